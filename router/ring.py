"""A consistent-hash ring. It depends only on its members' names and weights, so separate routers agree."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import chain

from xxhash import xxh3_64_intdigest

POINTS_PER_MEMBER = 256  # at weight 1; a member's share then strays by about 6%


class Ring:
    def __init__(self, weights: Mapping[str, float]) -> None:
        owners = {
            xxh3_64_intdigest(b"%b#%d" % (name.encode(), index)): name
            for name in sorted(weights)
            for index in range(max(1, round(POINTS_PER_MEMBER * weights[name])))
        }
        self._points = sorted(owners)
        self._owners = [owners[point] for point in self._points]
        self._size = len(weights)

    def home(self, key: int) -> str:
        return self._owners[bisect_left(self._points, key) % len(self._owners)]

    def shares(self) -> dict[str, float]:
        shares = dict.fromkeys(self._owners, 0.0)
        for index, (point, owner) in enumerate(zip(self._points, self._owners, strict=True)):
            shares[owner] += (point - self._points[index - 1]) % 2**64 / 2**64
        return shares

    def walk(self, key: int) -> Iterator[str]:
        """Each member once, starting with the key's home."""
        start = bisect_left(self._points, key)
        met: set[str] = set()
        for index in chain(range(start, len(self._owners)), range(start)):
            if (name := self._owners[index]) not in met:
                yield name
                met.add(name)
                if len(met) == self._size:
                    return
