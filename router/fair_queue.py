"""The order in which waiting requests are served: each tenant in turn, by tokens, and its own requests by age.

A tenant is charged only for what it is served. One that starts to wait joins level with the others, so it neither
pays for its past nor spends credit saved up while away.
"""

from collections.abc import Iterator
from heapq import merge
from itertools import accumulate
from operator import itemgetter
from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._lines: dict[str, dict[T, int]] = {}  # tenant -> item -> tokens
        self._served: dict[str, int] = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def in_order(self) -> Iterator[T]:
        """A snapshot, so items may be removed meanwhile."""
        lines = [
            zip(accumulate([self._served[tenant], *line.values()]), list(line), strict=False)
            for tenant, line in self._lines.items()
        ]
        return map(itemgetter(1), merge(*lines, key=itemgetter(0)))

    def oldest_of_each_tenant(self) -> list[T]:
        return [next(iter(line)) for line in self._lines.values()]

    def newest_of_the_longest_line(self) -> T:
        return next(reversed(max(self._lines.values(), key=len)))

    def push(self, item: T, tenant: str, tokens: int) -> None:
        if tenant not in self._lines:
            self._served[tenant] = min(self._served.values(), default=0)
        self._lines.setdefault(tenant, {})[item] = tokens
        self._length += 1

    def discard(self, item: T, tenant: str, was_served: bool) -> None:
        if item not in (line := self._lines.get(tenant, {})):
            return
        self._served[tenant] += line.pop(item) * was_served
        self._length -= 1
        if not line:
            del self._lines[tenant], self._served[tenant]
