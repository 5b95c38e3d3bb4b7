"""Free space in a tier: best fit, with neighbouring holes merged.

Best fit refills a hole with a slot of its own size where it can, so slots of several sizes share one tier without a
fixed split between them.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable


class Extents:
    def __init__(self, regions: Iterable[range], taken: Iterable[tuple[int, int]] = ()) -> None:
        """Regions are in order and do not touch. `taken` has the start and size of each slot already in them."""
        self._end_by_start: dict[int, int] = {}
        self.used = 0
        slots = sorted(taken, reverse=True)
        for region in regions:
            free_from = region.start
            while slots and slots[-1][0] < region.stop:
                start, size = slots.pop()
                if start < free_from:
                    raise ValueError("slots overlap")
                if start > free_from:
                    self._end_by_start[free_from] = start
                free_from = start + size
                self.used += size
            if region.stop > free_from:
                self._end_by_start[free_from] = region.stop
        self._start_by_end = {end: start for start, end in self._end_by_start.items()}
        self._holes = sorted((end - start, start) for start, end in self._end_by_start.items())

    def take(self, size: int) -> int | None:
        """The offset of a new slot, or None if no hole is large enough."""
        index = bisect_left(self._holes, (size, 0))
        if index == len(self._holes):
            return None
        start = self._holes[index][1]
        self._add(start + size, self._remove(start))
        self.used += size
        return start

    def holes(self) -> list[tuple[int, int]]:
        """The start and end of each."""
        return list(self._end_by_start.items())

    def give_back(self, start: int, size: int) -> None:
        end = start + size
        if end in self._end_by_start:
            end = self._remove(end)
        if start in self._start_by_end:
            start = self._start_by_end[start]
            self._remove(start)
        self._add(start, end)
        self.used -= size

    def _add(self, start: int, end: int) -> None:
        if end > start:
            insort(self._holes, (end - start, start))
            self._end_by_start[start] = end
            self._start_by_end[end] = start

    def _remove(self, start: int) -> int:
        """Forgets the hole at `start` and returns its end."""
        end = self._end_by_start.pop(start)
        del self._start_by_end[end]
        del self._holes[bisect_left(self._holes, (end - start, start))]
        return end
