"""The order in which waiting requests are served: start-time fair queueing, by tokens.

Each tenant gets an equal share of tokens while it has requests waiting. A request's place is fixed when it arrives
and later arrivals start no earlier than the one being served, so nothing waits for ever.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._entries: list[tuple[int, int, T]] = []
        self._entry_of: dict[T, tuple[int, int, T]] = {}
        self._arrivals = count()
        self._next_start: dict[str, int] = {}
        self._clock = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[T]:
        return (item for _, _, item in self._entries)

    def __contains__(self, item: T) -> bool:
        return item in self._entry_of

    @property
    def last(self) -> T:
        """The item that would be served last, which belongs to the tenant with the most waiting."""
        return self._entries[-1][2]

    def push(self, item: T, tenant: str, tokens: int) -> None:
        start = max(self._clock, self._next_start.get(tenant, 0))
        self._next_start[tenant] = start + tokens
        self._entry_of[item] = (start, next(self._arrivals), item)
        insort(self._entries, self._entry_of[item])

    def remove(self, item: T, served: bool) -> None:
        entry = self._entry_of.pop(item)
        del self._entries[bisect_left(self._entries, entry)]
        if served:
            self._clock = max(self._clock, entry[0])
        if not self._entries:
            self._next_start.clear()
