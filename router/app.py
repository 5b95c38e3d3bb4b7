"""Puts the router together and runs it."""

import asyncio
import gc
import logging
import resource
import socket
import ssl
from time import monotonic, time

from ..proto.addresses import check_store_address, is_loopback
from ..proto.errors import UserError
from ..proto.secret import bearer, cluster_secret
from .apis import ApiError
from .dispatcher import Dispatcher
from .endpoints import Endpoints
from .fleet import Fleet
from .ledger import Ledger
from .membership import Membership
from .policies import POLICIES
from .relay import Relay
from .server import Client, Server
from .settings import RouterSettings
from .stats.api import StatsApi
from .stats.views import Views
from .store_link import StoreLink
from .tenants import Tenants
from .timeline import STEP_S

TICK_S = 0.1
TICKS_PER_SWEEP = 5

logger = logging.getLogger("kvlane")


class Router:
    def __init__(self, settings: RouterSettings) -> None:
        """Checks the settings, and raises UserError. Nothing runs until `serve`."""
        if settings.policy not in POLICIES:
            raise UserError(f"There is no policy {settings.policy!r}. Choose one of: {', '.join(POLICIES)}.")
        if not settings.api_keys and not is_loopback(settings.host):
            raise UserError(f"Anyone who can reach {settings.host} could use the models. Set --api-key as well.")
        self._settings = settings
        self._tls = _tls_context(settings)
        credentials = b"authorization: %b\r\n" % bearer(settings.secret) if settings.secret else b""
        fleet, ledger = Fleet(has_pool=bool(settings.stores)), Ledger()
        stores = list(dict.fromkeys(map(check_store_address, settings.stores)))
        self._store = StoreLink(stores, settings.secret or cluster_secret(), fleet, ledger) if stores else None
        self._membership = Membership(fleet, settings, credentials)
        self._dispatcher = Dispatcher(fleet, POLICIES[settings.policy], settings.queue_timeout_s)
        self._relay = Relay(settings, self._dispatcher, self._membership, ledger, credentials, self._store)
        tenants = Tenants(settings.api_keys, settings.secret, settings.secret_lasts)
        self._views = Views(ledger, fleet, self._membership, self._dispatcher, self._store, settings.prices)
        stats = StatsApi(self._views, self._store)
        endpoints = Endpoints(tenants, fleet, self._membership, self._dispatcher, self._relay, stats, self._store)
        self._server = Server(settings, endpoints.find)

    async def serve(self, listener: socket.socket) -> None:
        """Runs until cancelled, and then lets the requests under way finish."""
        settings, loop = self._settings, asyncio.get_running_loop()
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # two for each stream
        gc.freeze()
        gc.set_threshold(100_000)  # requests leave few cycles, and each full collection walks the large tables
        try:
            members = [self._membership.add(spec) for spec in settings.workers]
        except ApiError as error:
            raise UserError(str(error)) from None
        chores = [loop.create_task(chore) for chore in (self._tick(), self._ping(), self._sample())]
        if self._store:
            chores.append(loop.create_task(self._store.run()))
        # A ring that lacks some workers would send the first requests to the wrong homes.
        for member in members:
            await member.was_checked.wait()
        accepting = await loop.create_server(
            lambda: Client(self._server),
            sock=listener,
            backlog=4096,
            ssl=self._tls,
            ssl_handshake_timeout=settings.header_timeout_s if self._tls else None,
        )
        logger.info("Routing at %s", settings.url)
        try:
            for failed in (await asyncio.wait(chores, return_when=asyncio.FIRST_COMPLETED))[0]:
                failed.result()
        finally:
            accepting.close()
            await self._drain()

    async def _drain(self) -> None:
        self._server.close_idle()
        deadline = monotonic() + self._settings.shutdown_timeout_s
        while self._server.clients and monotonic() < deadline:
            await asyncio.sleep(TICK_S)
        for client in list(self._server.clients):
            client.abort()

    async def _tick(self) -> None:
        while True:
            for _ in range(TICKS_PER_SWEEP):
                await asyncio.sleep(TICK_S)
                self._dispatcher.tick(monotonic())
            self._server.sweep(monotonic())

    async def _sample(self) -> None:
        while True:
            # Just before each whole step of the clock, which is where a history's steps end.
            await asyncio.sleep(STEP_S - (time() + 2 * TICK_S) % STEP_S + TICK_S)
            self._views.sample()

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(self._settings.ping_interval_s / 2)
            for reply in list(self._relay.admitted_streams):
                reply.keep_alive()


def _tls_context(settings: RouterSettings) -> ssl.SSLContext | None:
    if not (settings.ssl_certfile or settings.ssl_keyfile):
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.ssl_certfile or "", settings.ssl_keyfile, password="")
    except OSError as error:
        raise UserError(f"--ssl-certfile and --ssl-keyfile must name a PEM certificate and its key: {error}") from None
    return context
