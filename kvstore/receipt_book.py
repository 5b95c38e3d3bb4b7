"""The latest receipts, kept for any number of routers to collect."""

from collections import deque
from itertools import islice

from ..proto.receipts import Receipt

MAX_RECEIPTS = 20_000


class ReceiptBook:
    def __init__(self) -> None:
        self.count = 0  # ever, and so the number of the next
        self._latest: deque[Receipt] = deque(maxlen=MAX_RECEIPTS)

    def add(self, receipts: list[Receipt]) -> None:
        self._latest.extend(receipts)
        self.count += len(receipts)

    def since(self, number: int) -> list[Receipt]:
        return list(islice(reversed(self._latest), max(0, self.count - number)))[::-1]
