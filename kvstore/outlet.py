"""Packs blocks for a peer, from whichever tier has them. Those on disk go out without displacing anything in DRAM."""

import mmap
from collections.abc import Iterator, Sequence
from time import monotonic, time

from ..proto.figures import TransferFigures
from .cache import Cache
from .checksum import checksum
from .disk import Disk
from .disk_files import MAX_CALL_BYTES
from .memory import Memory
from .meter import Meter
from .tier import Hold, Slot
from .transport import CALL_BYTES, Blocks, Parcel, blocks_per_call


class Outlet:
    def __init__(self, cache: Cache, memory: Memory, disk: Disk | None, figures: TransferFigures) -> None:
        self._cache = cache
        self._memory = memory
        self._disk = disk
        self._meter = Meter(figures)

    def pack(self, keys: Sequence[bytes]) -> Parcel | None:
        """None unless all the blocks are held. They are pinned until the parcel ends."""
        cache, in_dram, on_disk, started = self._cache, Hold(), Hold(), monotonic()
        count = cache.dram.count(keys)
        near, far = cache.dram.pin(keys[:count], in_dram), cache.disk.pin(keys[count:], on_disk)
        reads: list[tuple[list[bytes], int]] = []

        def release() -> None:
            cache.dram.release(in_dram)
            cache.disk.release(on_disk)

        if not keys or len(near) + len(far) < len(keys):
            return release()

        def blocks() -> Iterator[Blocks]:
            yield from self._from_dram(near)
            yield from self._from_disk(far, reads)

        def on_end(sent: int) -> None:
            release()
            cache.dram.figures.loaded_blocks += min(len(near), sent // (near or far)[0].size)
            for read_keys, good in reads:
                assert self._disk
                self._disk.note_read(read_keys, good)
            self._meter.add(sent, monotonic() - started, sent == len(keys) * (near or far)[0].size, time())

        return Parcel(blocks(), on_end)

    def _from_dram(self, slots: list[Slot]) -> Iterator[Blocks]:
        for group in _in_groups(slots, CALL_BYTES):
            views = self._memory.views(group)
            yield [(view, checksum(slot.key, view)) for slot, view in zip(group, views, strict=True)]

    def _from_disk(self, slots: list[Slot], reads: list[tuple[list[bytes], int]]) -> Iterator[Blocks]:
        """Notes in `reads` what each read asked for, and how much of it was intact."""
        if not (slots and self._disk):
            return
        size, groups = slots[0].size, _in_groups(slots, MAX_CALL_BYTES)
        buffer = memoryview(mmap.mmap(-1, len(groups[0]) * size, mmap.MAP_PRIVATE))  # aligned, as O_DIRECT needs
        views = [buffer[start : start + size] for start in range(0, len(buffer), size)]
        for group in groups:
            good = self._disk.files.read(group, views)
            reads.append(([slot.key for slot in group], good))
            if good:
                yield [(view, slot.checksum) for slot, view in zip(group[:good], views, strict=False)]
            if good < len(group):
                return


def _in_groups(slots: list[Slot], size: int) -> list[list[Slot]]:
    step = blocks_per_call(slots[0].size, size) if slots else 1
    return [slots[start : start + step] for start in range(0, len(slots), step)]
