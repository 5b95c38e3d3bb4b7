"""Which block is in which slot, and which goes when room is needed. No I/O.

A block is useless without the blocks before it, so blocks form a tree and only leaves are evicted, least recently used
first. Using or pinning the last block of a chain therefore covers the whole chain.

A block being written is private to its writer and joins the tree at commit. Readers never see half a block, and a
stuck writer keeps nobody else from saving the same key.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from ..proto.store import SLOT_ALIGNMENT, PoolStats
from .extents import Extents


@dataclass(slots=True, eq=False)
class Block:
    key: bytes
    parent: "Block | None"
    offset: int
    size: int
    last_use: int = 0
    dependants: int = 0  # children and pins; evictable at zero
    queued: bool = False


@dataclass(slots=True)
class Hold:
    """What one client may touch, until `commit` or `release`."""

    offsets: list[int | None] = field(default_factory=list)
    pinned: list[Block] = field(default_factory=list)
    drafts: dict[bytes, Block] = field(default_factory=dict)


class Pool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._extents = Extents(capacity)
        self._blocks: dict[bytes, Block] = {}
        # One entry a block at most. An entry may be out of date; that is put right when it reaches the top.
        self._leaves: list[tuple[int, int, Block]] = []
        self._clock = count(1)
        self._saved = self._loaded = self._evicted = 0

    def match(self, keys: Sequence[bytes]) -> int:
        return len(self._use(keys))

    def pin(self, keys: Sequence[bytes]) -> Hold:
        chain = self._use(keys)
        if not chain or len(chain) < len(keys):
            return Hold(offsets=[None] * len(keys))
        hold = Hold(offsets=[block.offset for block in chain])
        self._pin(chain[-1], hold)
        self._loaded += len(chain)
        return hold

    def reserve(self, keys: Sequence[bytes], parents: Sequence[bytes | None], block_bytes: int) -> Hold:
        """Skips blocks that are already held, have lost their parent, or find no room."""
        size = -(-block_bytes // SLOT_ALIGNMENT) * SLOT_ALIGNMENT
        hold = Hold()
        for key in parents:  # before making room, which could otherwise evict them
            if key in self._blocks:
                self._pin(self._blocks[key], hold)
        for key, parent_key in zip(keys, parents, strict=True):
            parent = None if parent_key is None else hold.drafts.get(parent_key) or self._blocks.get(parent_key)
            is_new = key not in self._blocks and key not in hold.drafts
            offset = self._make_room(size) if is_new and (parent or parent_key is None) else None
            if offset is not None:
                hold.drafts[key] = Block(key, parent, offset, size)
            hold.offsets.append(offset)
        return hold

    def commit(self, hold: Hold) -> None:
        now = next(self._clock)
        # A draft that another writer has beaten stays behind, and its children adopt the winner.
        for block in [draft for key, draft in hold.drafts.items() if key not in self._blocks]:
            if block.parent:
                block.parent = self._blocks[block.parent.key]
                block.parent.dependants += 1
            block.last_use = now
            self._blocks[block.key] = hold.drafts.pop(block.key)
            self._queue(block)
            self._saved += 1
        self.release(hold)

    def release(self, hold: Hold) -> None:
        for draft in hold.drafts.values():
            self._extents.give_back(draft.offset, draft.size)
        for block in hold.pinned:
            block.dependants -= 1
            self._queue(block)
        hold.drafts, hold.pinned = {}, []

    def stats(self) -> PoolStats:
        return PoolStats(self.capacity, self._extents.used, len(self._blocks), self._saved, self._loaded, self._evicted)

    def _use(self, keys: Sequence[bytes]) -> list[Block]:
        """The leading blocks that are held and follow one another."""
        chain: list[Block] = []
        for block in map(self._blocks.get, keys):
            if block is None or (chain and block.parent is not chain[-1]):
                break
            chain.append(block)
        if chain:
            chain[-1].last_use = next(self._clock)
        return chain

    def _pin(self, block: Block, hold: Hold) -> None:
        block.dependants += 1
        hold.pinned.append(block)

    def _queue(self, block: Block) -> None:
        if not block.dependants and not block.queued:
            block.queued = True
            heapq.heappush(self._leaves, (block.last_use, block.offset, block))

    def _make_room(self, size: int) -> int | None:
        if size > self.capacity:
            return None
        while (offset := self._extents.take(size)) is None and self._leaves:
            queued_use, _, block = heapq.heappop(self._leaves)
            block.queued = False
            if block.dependants or block.last_use != queued_use:
                self._queue(block)
            else:
                self._evict(block)
        return offset

    def _evict(self, block: Block) -> None:
        del self._blocks[block.key]
        self._extents.give_back(block.offset, block.size)
        self._evicted += 1
        if parent := block.parent:
            parent.dependants -= 1
            parent.last_use = max(parent.last_use, block.last_use)
            self._queue(parent)
