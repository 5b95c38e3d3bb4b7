"""Gets blocks into the pool: makes room for them, and fills it from the disk or a peer."""

import asyncio
from collections import deque
from collections.abc import Sequence
from time import monotonic, time
from typing import Protocol

from ..proto.store import Run
from .budget import Budget
from .cache import Cache, Reservation
from .disk import Disk
from .memory import Memory
from .meter import Meter

# A waiting save holds GPU memory, so a disk that cannot keep up must not set the engines' pace.
MAX_STALL_S = 1.0
STALL_SHARE = 0.2
MAX_OFFER_STALL_S = 60
MIN_BATCH_BYTES = 8 << 20


class Source(Protocol):
    meter: Meter
    lanes: int  # batches under way at once
    batch_bytes: int

    async def read(self, keys: Sequence[bytes], views: Sequence[memoryview]) -> int:
        """Returns how many of the leading blocks have arrived intact. After that, nothing writes to the views."""
        ...


class Intake:
    def __init__(self, cache: Cache, memory: Memory, disk: Disk | None) -> None:
        self._cache = cache
        self._memory = memory
        self._disk = disk
        self._stalls = Budget(STALL_SHARE, MAX_STALL_S)

    async def reserve(self, runs: Sequence[Run], block_bytes: int, is_offer: bool = False) -> Reservation:
        """Waits for the disk, briefly, rather than break a lease. An offer can wait longer, and breaks none."""
        cache, offer_deadline = self._cache, monotonic() + MAX_OFFER_STALL_S
        while self._disk:
            reservation = cache.reserve(runs, block_bytes, False, time())
            if not reservation.is_short:
                return reservation
            cache.dram.release(reservation.hold)
            started, patience_s = monotonic(), offer_deadline - monotonic() if is_offer else self._stalls.left(time())
            try:
                if patience_s <= 0 or not await asyncio.wait_for(self._disk.rescue(), patience_s):
                    break
            except TimeoutError:
                break
            finally:
                self._stalls.spend(0 if is_offer else monotonic() - started)
        return cache.reserve(runs, block_bytes, not is_offer, time())

    async def fill(self, run: Run, block_bytes: int, born: float, source: Source, is_offer: bool = False) -> None:
        """Blocks become visible batch by batch, up to the first that fails. Not to be cancelled."""
        reservation = await self.reserve([run], block_bytes, is_offer)
        drafts = [draft for draft in reservation.drafts if draft]
        batch_bytes = min(source.batch_bytes, max(MIN_BATCH_BYTES, len(drafts) * block_bytes // source.lanes))
        step = max(1, batch_bytes // block_bytes)
        batches = deque(drafts[start : start + step] for start in range(0, len(drafts), step))
        reads: deque[tuple[Run, asyncio.Task[int]]] = deque()
        started, arrived, is_whole = monotonic(), 0, True
        try:
            while reads or (batches and is_whole):
                while batches and is_whole and len(reads) < source.lanes:
                    batch = batches.popleft()
                    part = Run(batch[0].parent, [slot.key for slot in batch], run.terms)
                    reads.append((part, asyncio.create_task(source.read(part.keys, self._memory.views(batch)))))
                part, read = reads.popleft()
                good = await read
                if is_whole:
                    arrived, is_whole = arrived + good, good == len(part.keys)
                    self._cache.publish(reservation, Run(part.parent, part.keys[:good], run.terms), born, time())
        finally:
            if not reads:  # else the process is ending, and threads may still write to the slots
                self._cache.dram.release(reservation.hold)
        if drafts:
            source.meter.add(arrived * reservation.size, monotonic() - started, is_whole, time())
