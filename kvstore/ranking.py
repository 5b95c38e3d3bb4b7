"""A priority queue whose items can be moved and removed."""

import heapq
from collections.abc import Iterator
from itertools import count
from typing import Generic, TypeVar

Item = TypeVar("Item")
Rank = TypeVar("Rank")


class Ranking(Generic[Rank, Item]):
    """Outdated entries stay in the heap until they reach its top, or outnumber the others."""

    def __init__(self) -> None:
        self._heap: list[tuple[Rank, int, Item]] = []
        self._current: dict[Item, tuple[Rank, int, Item]] = {}
        self._order = count()

    def __len__(self) -> int:
        return len(self._current)

    def __iter__(self) -> Iterator[Item]:
        return iter(self._current)

    def put(self, item: Item, rank: Rank) -> None:
        entry = self._current[item] = (rank, next(self._order), item)
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._current) + 64:
            self._heap = list(self._current.values())
            heapq.heapify(self._heap)

    def discard(self, item: Item) -> None:
        self._current.pop(item, None)

    def first(self) -> tuple[Rank, Item] | None:
        while self._heap:
            rank, _, item = entry = self._heap[0]
            if self._current.get(item) is entry:
                return rank, item
            heapq.heappop(self._heap)
        return None
