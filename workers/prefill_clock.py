"""How long this engine takes to compute a block, which the store weighs against fetching it."""

from ..proto.prefill import prefill_work

# Until a prefill has been timed, computing is taken to be slow, so a fresh engine fetches what it can.
ASSUMED_S_PER_TOKEN = 1e-3
KEPT_SHARE = 0.9  # of the earlier timings, at each new one
MIN_TIMED_TOKENS = 128


class PrefillClock:
    def __init__(self) -> None:
        self._seconds = self._work = 0.0

    def add(self, cached: int, total: int, seconds: float) -> None:
        if total - cached >= MIN_TIMED_TOKENS:
            self._seconds = KEPT_SHARE * self._seconds + seconds
            self._work = KEPT_SHARE * self._work + prefill_work(cached, total)

    def seconds_per_token(self, cached: int, total: int) -> float:
        if not self._work:
            return ASSUMED_S_PER_TOKEN
        return self._seconds / self._work * prefill_work(cached, total) / max(1, total - cached)
