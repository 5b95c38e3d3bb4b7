"""Samples of running totals: every few seconds for an hour, and every five minutes for a day. No I/O."""

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence

STEP_S = 10
COARSE_STEP_S = 300
MAX_WINDOW_S = 24 * 3600

Sample = dict[str, "array[float]"]  # by tenant or worker


class Timeline:
    def __init__(self) -> None:
        self._fine = deque[tuple[float, Sample]](maxlen=3600 // STEP_S + 2)
        self._coarse = deque[tuple[float, Sample]](maxlen=MAX_WINDOW_S // COARSE_STEP_S + 2)

    def add(self, now: float, totals: Mapping[str, Sequence[float]]) -> None:
        last = self._fine[-1][1] if self._fine else {}
        fresh = {name: array("d", numbers) for name, numbers in totals.items()}
        # An idle tenant's samples are all one object.
        sample = {name: last[name] if last.get(name) == numbers else numbers for name, numbers in fresh.items()}
        self._fine.append((now, sample))
        if not self._coarse or now - self._coarse[-1][0] >= COARSE_STEP_S:
            self._coarse.append((now, sample))

    def at(self, moment: float) -> Sample:
        """The last sample up to then; none before the first."""
        samples = self._fine if self._fine and self._fine[0][0] <= moment else self._coarse
        index = bisect_right(samples, moment, key=lambda sample: sample[0])
        return samples[index - 1][1] if index else {}
