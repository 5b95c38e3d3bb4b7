"""The conversations that have just had a turn on a worker, and will soon be back.

An agent's history is idle while its tool runs, so the cache would evict it for any newcomer. Once agents outnumber what
fits, each then evicts the next one due, and every turn is a miss. Counting these tokens as taken keeps most agents hot.
"""

from collections import OrderedDict


class Thinking:
    def __init__(self) -> None:
        self._by_end: OrderedDict[int, tuple[float, float]] = OrderedDict()  # a prompt's end -> tokens, expiry
        self._tokens = 0.0

    def tokens(self, now: float) -> float:
        while self._by_end and next(iter(self._by_end.values()))[1] < now:
            self.remove(next(iter(self._by_end)))
        return self._tokens if self._by_end else 0.0

    def add(self, end: int, tokens: float, now: float, for_s: float) -> None:
        self.remove(end)
        self._tokens = self.tokens(now) + tokens
        self._by_end[end] = (tokens, now + for_s)

    def remove(self, end: int) -> None:
        if entry := self._by_end.pop(end, None):
            self._tokens -= entry[0]
