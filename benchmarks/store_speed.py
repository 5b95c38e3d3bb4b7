"""`kvlane bench store`: each tier and path, beside Mooncake, Redis and the physical limit, in one run."""

import contextlib
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter, process_time

from msgspec import Struct
from rich.table import Table

from ..deploy.units import show_size
from ..proto.errors import UserError
from ..proto.store import SLOT_ALIGNMENT
from . import store_paths as paths
from .store_index import PROMPT_BLOCKS, IndexFigures, measure_index

ROUNDS = 9  # after one that warms up
PEERS = {"mooncake": paths.from_mooncake, "redis": paths.from_redis}


class Speed(Struct):
    gb_per_s: float
    cpu_s_per_gb: float  # of all the processes that take part

    def __str__(self) -> str:
        return f"{self.gb_per_s:.1f} / {self.cpu_s_per_gb:.2f}"


class Row(Struct):
    path: str
    block_bytes: int
    systems: dict[str, Speed]


class Results(Struct):
    rows: list[Row]
    index: IndexFigures | None


def measure(
    block_sizes: Sequence[int],
    prompt_bytes: int,
    peers: Sequence[str],
    indexed_blocks: int,
    folder: Path,
    tell: Callable[[str], None],
) -> Results:
    if unknown := set(peers) - PEERS.keys():
        raise UserError(f"There is no peer {unknown.pop()!r}. Choose among: {', '.join(PEERS)}.")
    if any(size % SLOT_ALIGNMENT or 4 * size > prompt_bytes for size in block_sizes):
        raise UserError("Each --block must be a multiple of 4KiB, and at most a quarter of --prompt.")
    if not folder.is_dir():
        raise UserError(f"--disk must name a folder on the drive to measure, and {folder} is none.")
    rows = []
    for size in block_sizes:
        prompt = paths.Prompt(size, prompt_bytes // size)
        others = [PEERS[name](prompt) for name in peers]
        for name, group in {
            "DRAM": [paths.in_dram(prompt)],
            "disk": [paths.on_disk(prompt, folder), paths.to_disk(prompt, folder)],
            "a peer's DRAM": [paths.between_stores(prompt, None), paths.over_bare_tcp(prompt), *others],
            "a peer's disk": [paths.between_stores(prompt, folder)],
        }.items():
            tell(f"Blocks of {show_size(size)}: {name}")
            with contextlib.ExitStack() as running:
                rows += _race([way for ways in group for way in running.enter_context(ways)], prompt)
    if indexed_blocks:
        tell(f"An index of {indexed_blocks:,} blocks")
    order = list(dict.fromkeys(row.path for row in rows))
    rows.sort(key=lambda row: order.index(row.path))
    return Results(rows, measure_index(indexed_blocks, folder) if indexed_blocks else None)


def _race(ways: list[paths.Way], prompt: paths.Prompt) -> list[Row]:
    """They take turns, and each one's median counts. Where a system has several ways, its fastest does."""
    rounds = [[_time(way, prompt.bytes / 1e9) for way in ways] for _ in range(ROUNDS + 1)][1:]
    rows: dict[str, Row] = {}
    for way, own in zip(ways, zip(*rounds, strict=True), strict=True):
        speed = Speed(*map(statistics.median, zip(*own, strict=True)))
        systems = rows.setdefault(way.path, Row(way.path, prompt.block_bytes, {})).systems
        systems[way.system] = max(speed, systems.get(way.system, speed), key=lambda one: one.gb_per_s)
    return list(rows.values())


def _time(way: paths.Way, gigabytes: float) -> tuple[float, float]:
    way.prepare()
    theirs = sum(child.cpu_seconds() for child in way.children)
    started, ours = perf_counter(), process_time()
    way.move()
    seconds, ours = perf_counter() - started, process_time() - ours
    return gigabytes / seconds, (ours + sum(child.cpu_seconds() for child in way.children) - theirs) / gigabytes


def table_of(results: Results) -> Table:
    systems = list(dict.fromkeys(name for row in results.rows for name in row.systems))
    table = Table("Path", "Block", *systems, title="GB/s / CPU seconds a GB")
    for row in results.rows:
        table.add_row(row.path, show_size(row.block_bytes), *(str(row.systems.get(name, "")) for name in systems))
    if index := results.index:
        table.caption = (
            f"With {index.blocks:,} blocks indexed, in {index.memory_mb:,.0f} MB: looking up and pinning "
            f"{PROMPT_BLOCKS:,} takes {index.lookup_and_pin_ms:.2f} ms (p99 {index.lookup_and_pin_p99_ms:.2f}), "
            f"and a start after SIGKILL {index.reopen_s:.1f} s."
        )
    return table
