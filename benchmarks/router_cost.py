"""`kvlane bench router`: what a request costs in kvlane and in its peers, on the same mock workers, in one run."""

import asyncio
import contextlib
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter

from msgspec import Struct, structs
from rich.table import Table

from ..deploy.ports import free_port
from ..proto.errors import UserError
from ..router.apis import API_BY_PATH
from ..router.upstream import Upstream
from .agent_bodies import agent_bodies
from .children import Started, started
from .mock_replies import WORD
from .peer_routers import router_command

WORKERS = 4
CLIENTS = 16
ROUNDS = 3
START_TIMEOUT_S = 300
REPLY_TIMEOUT_S = 60
HEADERS = b"content-type: application/json\r\nanthropic-version: 2023-06-01\r\n"
PATHS = {api.name: path for path, api in API_BY_PATH.items()}


class Case(Struct, frozen=True):
    api: str
    kilobytes: int
    stream: bool
    markers: bool

    def __str__(self) -> str:
        return f"{self.api}, {self.kilobytes} kB{', 200 chunks' * self.stream}{', markers' * self.markers}"


class Figures(Struct):
    cpu_us: float
    added_latency_us: float | None  # for a stream, the workers' own jitter would drown it
    memory_mb: float

    def __str__(self) -> str:
        return " / ".join("-" if figure is None else f"{figure:,.0f}" for figure in structs.astuple(self))


class Result(Struct):
    case: Case
    routers: dict[str, Figures | None]  # None: that router refused the requests

    @property
    def advantage(self) -> float | None:
        """The best peer's CPU time over kvlane's."""
        peers = [figures.cpu_us for name, figures in self.routers.items() if figures and name != "kvlane"]
        ours = self.routers["kvlane"]
        return min(peers) / ours.cpu_us if peers and ours else None


@dataclass
class Target:
    upstream: Upstream
    process: Started


class Refused(Exception):
    pass


def cases_for(apis: list[str], sizes: list[int]) -> list[Case]:
    if unknown := set(apis) - PATHS.keys():
        raise UserError(f"There is no API {unknown.pop()!r}. Choose among: {', '.join(PATHS)}.")
    return [
        Case(api, kilobytes, stream, markers)
        for api in apis
        for kilobytes, stream in [*((size, False) for size in sizes), (max(sizes), True)]
        for markers in ((False,) if api == "completions" else (False, True))
    ]


async def measure(cases: list[Case], peers: list[str], seconds: float, report: Callable[[str], None]) -> list[Result]:
    ports = [free_port() for _ in range(WORKERS)]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    mocks = [sys.executable, "-m", f"{__package__}.mock_workers", *map(str, ports)]
    with contextlib.ExitStack() as processes:
        direct = await _ready("the mock workers", Target(Upstream(urls[-1]), processes.enter_context(started(mocks))))
        routers: dict[str, Target] = {}
        for name in ["kvlane", *peers]:
            report(f"Starting {name}")
            process = processes.enter_context(started(router_command(name, port := free_port(), urls)))
            routers[name] = await _ready(name, Target(Upstream(f"http://127.0.0.1:{port}"), process))
        results = []
        for number, case in enumerate(cases, 1):
            report(f"{number}/{len(cases)}  {case}")
            results.append(await _measure_case(case, direct, routers, seconds))
        return results


async def _ready(name: str, target: Target) -> Target:
    deadline, bodies = perf_counter() + START_TIMEOUT_S, agent_bodies("chat", 1000, False, False, 0)
    while target.process.process.poll() is None and perf_counter() < deadline:
        with contextlib.suppress(Refused):
            await _drive(target, "chat", [bodies], 0)
            return target
        await asyncio.sleep(0.3)
    raise UserError(f"{name} did not start:\n{target.process.log.read_text(errors='replace')[-2000:]}")


async def _measure_case(case: Case, direct: Target, routers: dict[str, Target], seconds: float) -> Result:
    clients = [agent_bodies(case.api, case.kilobytes * 1000, case.markers, case.stream, n) for n in range(CLIENTS)]
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in routers}
    for _ in range(ROUNDS):  # taking turns, so that a change in the machine's speed touches all alike
        baseline = await _latency(direct, case, clients[0], seconds)
        for name in list(samples):
            target = routers[name]
            try:
                alone = await _latency(target, case, clients[0], seconds)
                before = target.process.cpu_seconds()
                requests = len(await _drive(target, case.api, clients, seconds))
                samples[name].append(((target.process.cpu_seconds() - before) / requests, alone - baseline))
            except Refused:
                del samples[name]
    figures: dict[str, Figures | None] = dict.fromkeys(routers)
    for name, rounds in samples.items():
        cpu, latency = (round(statistics.median(column) * 1e6) for column in zip(*rounds, strict=True))
        figures[name] = Figures(
            cpu, None if case.stream else latency, round(routers[name].process.memory_bytes() / 1e6)
        )
    return Result(case, figures)


async def _latency(target: Target, case: Case, bodies: Iterator[bytes], seconds: float) -> float:
    return 0.0 if case.stream else statistics.median(await _drive(target, case.api, [bodies], seconds / 5))


async def _drive(target: Target, api: str, clients: list[Iterator[bytes]], seconds: float) -> list[float]:
    """Each client sends one request after another, and at least one. Returns their latencies."""
    latencies: list[float] = []
    deadline = perf_counter() + seconds

    async def client(bodies: Iterator[bytes]) -> bool:
        for body in bodies:
            sent = perf_counter()
            async with asyncio.timeout(REPLY_TIMEOUT_S):
                status, reply = await target.upstream.fetch(b"POST", PATHS[api], HEADERS, [body])
            latencies.append(perf_counter() - sent)
            if status != 200 or WORD.encode() not in reply:
                return False
            if perf_counter() > deadline:
                break
        return True

    if not all(outcome is True for outcome in await asyncio.gather(*map(client, clients), return_exceptions=True)):
        raise Refused
    return latencies


def table_of(results: list[Result]) -> Table:
    table = Table("", title="CPU µs a request / added latency µs / memory MB, with mock workers", box=None)
    for name in [*results[0].routers, "CPU: best peer / kvlane"]:
        table.add_column(name, justify="right")
    for result in results:
        cells = (str(figures or "refused") for figures in result.routers.values())
        table.add_row(str(result.case), *cells, f"{result.advantage:.1f}x" if result.advantage else "")
    return table
