"""Answers lookups. What is missing from DRAM is brought from the disk or a peer, if that beats recomputing it.

A *flight* brings one chain. Lookups that need its blocks wait for it and start none of their own, so there is one
transfer however many ask. A lookup gives up at its deadline and takes what has arrived; the flight goes on.
"""

import asyncio
from collections.abc import Callable, Sequence
from itertools import count
from time import time

from ..proto.store import Fetching, Found, Lookup, Run
from .cache import Cache
from .disk import Disk
from .intake import Intake, Source
from .meter import PREFILL_WEIGHT
from .peers import Peers

QUICK_ANSWER_S = 0.002  # enough to learn from Redis that nobody has more
MIN_PATIENCE_S = 0.5
MAX_PATIENCE_S = 30
ANSWER_LIFE_S = 60  # for a client that does not come back for it
PROGRESS_CHECK_S = 0.02
MAX_LOOKUPS = 4096
MAX_FLIGHTS = 256


class Fetcher:
    def __init__(self, cache: Cache, intake: Intake, disk: Disk | None, peers: Peers | None) -> None:
        self._cache = cache
        self._intake = intake
        self._disk = disk
        self._peers = peers
        self._flights: set[asyncio.Task[None]] = set()
        self._flight_of: dict[bytes, asyncio.Task[None]] = {}
        self._lookups: dict[int, tuple[asyncio.Future[list[None]], Callable[[], Found]]] = {}
        self._numbers = count(int(time() * 1e6))  # so that a number from before a restart names nothing

    async def look_up(self, lookup: Lookup) -> Found | Fetching:
        cache, chains = self._cache, lookup.chains
        for keys in chains:
            cache.use(keys, lookup.terms, time())
        in_dram = min(map(cache.in_dram, chains), default=0)
        readable = min(map(cache.readable, chains), default=0)

        def answer() -> Found:
            blocks = min(map(cache.in_dram, chains), default=0)
            return Found(blocks, min(in_dram, blocks), min(readable, blocks), may_demote=bool(self._disk))

        has_peers = self._peers and self._peers.directory.others
        missing = (min(map(len, chains), default=0) if has_peers else readable) - max(in_dram, lookup.on_gpu)
        if missing <= 0 or len(self._lookups) >= MAX_LOOKUPS:
            return answer()
        patience_s = min(max(PREFILL_WEIGHT * missing * lookup.terms.recompute_s, MIN_PATIENCE_S), MAX_PATIENCE_S)
        waiting = asyncio.gather(*(self._wait_for(keys, lookup, patience_s) for keys in chains))
        number = next(self._numbers)
        self._lookups[number] = waiting, answer
        expiry = asyncio.get_running_loop().call_later(ANSWER_LIFE_S, self._lookups.pop, number, None)
        await asyncio.wait([waiting], timeout=QUICK_ANSWER_S)
        if isinstance(reply := self.poll(number), Found):
            expiry.cancel()
        return reply

    def poll(self, number: int) -> Found | Fetching:
        if number not in self._lookups:
            return Found()
        waiting, answer = self._lookups[number]
        if not waiting.done():
            return Fetching(number)
        self._lookups.pop(number, None)
        return answer()

    async def _wait_for(self, keys: list[bytes], lookup: Lookup, patience_s: float) -> None:
        deadline = time() + patience_s
        while (have := self._cache.in_dram(keys)) < len(keys) and time() < deadline:
            if flight := self._flight_of.get(keys[have]):
                # It may be on its way to a much longer chain, so its end is not waited for.
                await asyncio.wait([flight], timeout=PROGRESS_CHECK_S)
                if flight.done() and self._cache.in_dram(keys) == have:
                    return
            else:
                if len(self._flights) < MAX_FLIGHTS:
                    await asyncio.wait([self._start_flight(keys, have, lookup)], timeout=deadline - time())
                return

    def _start_flight(self, keys: list[bytes], have: int, lookup: Lookup) -> asyncio.Task[None]:
        def land(flight: asyncio.Task[None]) -> None:
            self._flights.discard(flight)
            for key in keys[have:]:
                if self._flight_of.get(key) is flight:
                    del self._flight_of[key]

        self._flights.add(flight := asyncio.create_task(self._fly(keys, lookup)))
        self._flight_of.update(dict.fromkeys(keys[have:], flight))
        flight.add_done_callback(land)
        return flight

    async def _fly(self, keys: list[bytes], lookup: Lookup) -> None:
        cache = self._cache
        if self._disk and not self._disk.is_stuck and (readable := cache.readable(keys)):
            lease = cache.leases.of[keys[0]]
            await self._pull(keys[:readable], lookup, lease.block_bytes, lease.born, self._disk)
        if self._peers and (wanted := max(cache.in_dram(keys), lookup.on_gpu)) < len(keys):
            for peer, holding in await self._peers.find(keys, wanted):
                await self._pull(keys[: holding.blocks], lookup, holding.block_bytes, time() - holding.age_s, peer)

    async def _pull(self, keys: Sequence[bytes], lookup: Lookup, block_bytes: int, born: float, source: Source) -> None:
        have = self._cache.in_dram(keys)
        spared = len(keys) - max(have, lookup.on_gpu)
        if spared > 0 and source.meter.pays(
            (len(keys) - have) * block_bytes, spared * lookup.terms.recompute_s, time()
        ):
            run = Run.of(keys, have, lookup.terms)
            await self._intake.fill(run, block_bytes, born, source)
