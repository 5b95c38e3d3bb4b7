"""An allowance that refills at a steady rate."""


class Budget:
    def __init__(self, per_second: float, most: float) -> None:
        self.most = self._left = most
        self._per_second = per_second
        self._at = 0.0

    def left(self, now: float) -> float:
        self._left = min(self.most, self._left + max(0.0, now - self._at) * self._per_second)
        self._at = now
        return self._left

    def spend(self, amount: float) -> None:
        self._left -= amount
