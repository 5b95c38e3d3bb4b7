"""Collects receipts and figures from the node's store. Requests never wait on it."""

import asyncio

import msgspec

from ..proto import store as wire
from .fleet import Fleet
from .ledger import Ledger

INTERVAL_S = 0.5
TIMEOUT_S = 1.0


class StoreLink:
    def __init__(self, path: str, secret: str, fleet: Fleet, ledger: Ledger) -> None:
        self._path = path
        self._hello = wire.frame(wire.Hello(secret))
        self._fleet = fleet
        self._ledger = ledger
        self._one_at_a_time = asyncio.Lock()
        self._pool_id = ""
        self._cursor = 0
        self.stats: wire.PoolStats | None = None  # None while the store is away

    async def run(self) -> None:
        while True:
            await self.collect()
            await asyncio.sleep(INTERVAL_S)

    async def collect(self) -> None:
        try:
            async with asyncio.timeout(TIMEOUT_S), self._one_at_a_time:
                self._take(await self._ask())
        except (OSError, EOFError, msgspec.DecodeError):
            self.stats = None

    async def _ask(self) -> wire.Report:
        reader, writer = await asyncio.open_unix_connection(self._path)
        try:
            writer.write(self._hello)
            welcome = wire.decode_reply(await wire.read_payload(reader))
            if not isinstance(welcome, wire.Welcome):
                raise ConnectionError(welcome)
            if welcome.pool_id != self._pool_id and self._fleet.pool:
                self._pool_id, self._cursor = welcome.pool_id, 0
                self._fleet.pool.clear()
            writer.write(wire.frame(wire.Collect(self._cursor)))
            report = wire.decode_reply(await wire.read_payload(reader))
            if not isinstance(report, wire.Report):
                raise ConnectionError(report)
            return report
        finally:
            writer.close()

    def _take(self, report: wire.Report) -> None:
        self.stats, self._cursor = report.stats, report.cursor
        for receipt in report.receipts:
            self._ledger.add_receipt(receipt)
        stats, worker = report.stats, next((w for w in self._fleet.workers.values() if w.is_up), None)
        if self._fleet.pool and worker and stats.blocks:
            blocks = stats.capacity_bytes // (stats.used_bytes // stats.blocks)
            self._fleet.pool.report_size(blocks * worker.profile.block_size)
