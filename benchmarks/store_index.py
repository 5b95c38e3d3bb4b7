"""The store with a large index: the time of a lookup, and of a start after SIGKILL."""

import random
import statistics
import tempfile
from pathlib import Path
from time import perf_counter, sleep

from msgspec import Struct

from ..kvstore.disk import INDEX_INTERVAL_S
from ..proto.errors import UserError
from ..proto.leases import Terms
from ..proto.store import Pin
from .store_rig import RunningStore, chain_of

PROMPT_BLOCKS = 1600
BLOCK_BYTES = 4096  # the index does not depend on it
LOOKUPS = 300
TERMS = Terms(ttl_s=300)


class IndexFigures(Struct):
    blocks: int
    lookup_and_pin_ms: float  # the median
    lookup_and_pin_p99_ms: float
    reopen_s: float  # from starting the process to its first answer
    memory_mb: float  # without the pool


def measure_index(blocks: int, folder: Path) -> IndexFigures:
    chains = [chain_of(str(number), PROMPT_BLOCKS) for number in range(-(-blocks // PROMPT_BLOCKS))]
    blocks, contents = len(chains) * PROMPT_BLOCKS, [bytes(BLOCK_BYTES)] * PROMPT_BLOCKS
    sizes = {"dram_bytes": blocks * BLOCK_BYTES, "disk_bytes": 3 * blocks * BLOCK_BYTES, "disk_bytes_per_day": 1 << 50}
    with tempfile.TemporaryDirectory(prefix="kvlane-", dir=folder) as disk, RunningStore(disk=disk, **sizes) as store:
        for keys in chains:
            store.save(keys, BLOCK_BYTES, TERMS, blocks=contents)
        store.wait_until_on_disk(blocks, 600)
        times = [_look_up_and_pin(store, keys) for keys in random.Random(0).choices(chains, k=LOOKUPS)]
        memory = store.child.tree()[-1].memory_info()
        sleep(5 * INDEX_INTERVAL_S)
        store.kill()
        started = perf_counter()
        store.start()
        reopen_s, figures = perf_counter() - started, store.figures().disk
        if not figures or figures.blocks != blocks or store.look_up(chains[-1], TERMS).blocks != PROMPT_BLOCKS:
            raise UserError(f"The benchmark stopped: of {blocks:,} blocks, the reopened disk has {figures}.")
    p99 = statistics.quantiles(times, n=100)[-1]
    return IndexFigures(blocks, 1e3 * statistics.median(times), 1e3 * p99, reopen_s, (memory.rss - memory.shared) / 1e6)


def _look_up_and_pin(store: RunningStore, keys: list[bytes]) -> float:
    keys = [bytes(bytearray(key)) for key in keys]  # as a worker has them: just made
    started = perf_counter()
    store.look_up(keys, TERMS)
    with store.client.granted(Pin(keys), store.pool_id) as offsets:
        seconds = perf_counter() - started
    if None in offsets:
        raise UserError("The benchmark stopped: a prompt was missing from the pool.")
    return seconds
