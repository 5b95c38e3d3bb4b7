"""A prompt as the router sees it: one byte string, and a chain of hashes along it.

The next turn of a conversation extends the string, so it shares the chain's start. Pieces grow with their position:
the chain stays short (about 65 links for 500 kB), and a match is never off by more than a tenth of its length.
"""

from bisect import bisect_right
from itertools import pairwise

from xxhash import xxh3_64_intdigest

MIN_PIECE_BYTES = 256

CUTS = [0]  # link i covers the first CUTS[i] bytes
while CUTS[-1] < 1 << 40:
    CUTS.append(CUTS[-1] + max(MIN_PIECE_BYTES, CUTS[-1] // 10))
PIECE_BYTES = [0, *(end - start for start, end in pairwise(CUTS))]
_PIECES = [slice(start, end) for start, end in pairwise(CUTS)]


class Prompt:
    __slots__ = ("_text", "end", "links", "opening", "opening_size", "size")

    def __init__(self, scope: bytes, text: memoryview, opening_size: int) -> None:
        """`scope` is what keeps caches apart: model and salt. The opening is the part that names the conversation."""
        self._text = text
        self.size = len(text)
        link = xxh3_64_intdigest(scope)
        self.links = [link]
        for piece in _PIECES[: bisect_right(CUTS, self.size) - 1]:
            self.links.append(link := xxh3_64_intdigest(text[piece], link))
        self.end = self.hash_through(self.size)
        self.opening_size = min(opening_size, self.size)
        self.opening = self.end if opening_size >= self.size else self.hash_through(opening_size)

    def hash_through(self, size: int) -> int:
        """The `end` of the prompt that consists of this one's first `size` bytes."""
        depth = bisect_right(CUTS, size) - 1
        return xxh3_64_intdigest(self._text[CUTS[depth] : size], self.links[depth])

    def drop_text(self) -> None:
        self._text = memoryview(b"")
