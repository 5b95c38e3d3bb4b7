"""Every path that the router answers, and who may call it. Nothing else reaches a worker."""

from functools import partial
from time import monotonic
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from msgspec.json import encode

from ..proto.errors import UserError
from . import reports
from .apis import API_BY_PATH, COUNT_TOKENS_PATH, Api, ApiError
from .dispatcher import Dispatcher
from .fleet import Fleet
from .ledger import Ledger
from .membership import Membership
from .relay import Relay, read_job
from .server import Client, Endpoint, Request
from .sessions import name_of
from .store_link import StoreLink
from .tenants import Tenant, Tenants

RECENT_REQUESTS = 100
APIS = {api.name: api for api in API_BY_PATH.values()}


class _WorkerAddress(msgspec.Struct):
    url: str


class Endpoints:
    def __init__(
        self,
        tenants: Tenants,
        fleet: Fleet,
        membership: Membership,
        dispatcher: Dispatcher,
        relay: Relay,
        ledger: Ledger,
        store: StoreLink | None,
    ) -> None:
        self._tenants = tenants
        self._fleet = fleet
        self._membership = membership
        self._dispatcher = dispatcher
        self._ledger = ledger
        self._store = store
        self._for_tenants = {
            **{(b"POST", path): relay.generate for path in API_BY_PATH},
            (b"POST", COUNT_TOKENS_PATH): relay.count_tokens,
            (b"GET", b"/v1/models"): self._models,
            (b"POST", b"/explain"): self._explain,
        }
        self._for_anyone = {(b"GET", b"/health"): self._health, (b"GET", b"/ready"): self._ready}
        self._for_viewers = {(b"GET", b"/stats"): self._stats, (b"GET", b"/metrics"): self._metrics}
        self._for_owners = {(b"DELETE", b"/cache"): self._purge}
        self._for_admins = {(b"POST", b"/workers"): self._add_worker, (b"DELETE", b"/workers"): self._remove_worker}

    def find(self, request: Request) -> Endpoint:
        route, headers = (b"GET" if request.method == b"HEAD" else request.method, request.path), request.headers
        if for_tenant := self._for_tenants.get(route):
            tenant = self._tenants.identify(headers)
            request.tenant = tenant.name
            return partial(for_tenant, tenant)
        if endpoint := self._for_anyone.get(route):
            return endpoint
        if for_viewer := self._for_viewers.get(route):
            tenant = None if self._tenants.is_admin(headers) else self._tenants.identify(headers)
            return partial(for_viewer, tenant if self._tenants.count > 1 else None)
        if for_owner := self._for_owners.get(route):
            return partial(for_owner, None if self._tenants.is_admin(headers) else self._tenants.identify(headers))
        if endpoint := self._for_admins.get(route):
            if not self._tenants.is_admin(headers):
                raise ApiError(403, "Start the router with KVLANE_SECRET set, and send it as `Authorization: Bearer`.")
            return endpoint
        routes = (*self._for_tenants, *self._for_anyone, *self._for_viewers, *self._for_owners, *self._for_admins)
        if methods := [method.decode() for method, path in routes if path == request.path]:
            raise ApiError(405, f"This path takes {' or '.join(methods)}.")
        raise ApiError(
            404, f"No such path. There are: {', '.join(dict.fromkeys(path.decode() for _, path in routes))}."
        )

    async def _health(self, request: Request, client: Client) -> None:
        client.reply(200, b'{"status":"ok"}')

    async def _ready(self, request: Request, client: Client) -> None:
        up = sum(worker.is_up for worker in self._fleet.workers.values())
        client.reply(200 if up else 503, encode({"workers_up": up, "workers": len(self._fleet.workers)}))

    async def _models(self, tenant: Tenant, request: Request, client: Client) -> None:
        client.reply(200, encode({"object": "list", "data": list(self._fleet.models().values())}))

    async def _explain(self, tenant: Tenant, request: Request, client: Client) -> None:
        job, _ = read_job(_api_to_explain(request), request, tenant)
        client.reply(200, encode(reports.explanation(*self._dispatcher.consider(job, monotonic()))))

    async def _stats(self, only: Tenant | None, request: Request, client: Client) -> None:
        client.reply(200, encode(await self._gather_stats(only)))

    async def _metrics(self, only: Tenant | None, request: Request, client: Client) -> None:
        client.reply(
            200, reports.metrics(await self._gather_stats(only)), b"content-type: text/plain; version=0.0.4\r\n"
        )

    async def _gather_stats(self, only: Tenant | None) -> dict[str, Any]:
        """One tenant among several sees its own requests, and nothing of the fleet that they share."""
        if self._store:
            await self._store.collect()
        nodes = self._store.nodes if self._store and not only else []
        by_tenant = {only.name: self._ledger.by_tenant[only.name]} if only else self._ledger.by_tenant
        return {
            "totals": reports.sum_of(by_tenant),
            "tenants": by_tenant,
            "waiting_requests": self._dispatcher.waiting,
            "workers": [] if only else [reports.worker_report(member) for member in self._membership.members.values()],
            "store": reports.pool_of(nodes),
            "nodes": nodes,
            "recent": self._ledger.recent(only and only.name, RECENT_REQUESTS),
        }

    async def _purge(self, caller: Tenant | None, request: Request, client: Client) -> None:
        query = _query_of(request)
        # A misspelt or empty `session` would otherwise purge the whole tenant.
        if not all(query.values()) or not query.keys() <= {"tenant", "session"}:
            raise ApiError(400, "This takes only `tenant` and `session`, and neither may be empty.")
        if not (tenant := query.get("tenant") or (caller and caller.name)):
            raise ApiError(400, "Name the tenant, as in /cache?tenant=default.")
        if caller and tenant != caller.name:
            raise ApiError(403, "A key can purge only its own tenant's blocks.")
        if not self._store:
            raise ApiError(409, "This router knows no store. Start it with --store.")
        blocks = await self._store.purge(tenant, name_of(query.get("session", "").encode("latin-1")))
        client.reply(200, encode({"purged_blocks": blocks}))

    async def _add_worker(self, request: Request, client: Client) -> None:
        try:
            member = self._membership.add(msgspec.json.decode(request.body, type=_WorkerAddress).url)
        except (msgspec.DecodeError, UserError, RecursionError, UnicodeError) as error:
            raise ApiError(400, f'Send {{"url": "http://HOST:PORT"}}: {error}') from None
        await member.was_checked.wait()
        client.reply(201, encode(reports.worker_report(member)))

    async def _remove_worker(self, request: Request, client: Client) -> None:
        try:
            member = self._membership.remove(_query_of(request).get("name", ""))
        except UserError as error:
            raise ApiError(400, str(error)) from None
        client.reply(200, encode(reports.worker_report(member)))


def _query_of(request: Request) -> dict[str, str]:
    """In Latin-1, so that a value can be turned back into the bytes of a header."""
    query = request.target.partition(b"?")[2].decode("latin-1")
    return dict(parse_qsl(query, keep_blank_values=True, encoding="latin-1"))


def _api_to_explain(request: Request) -> Api:
    if name := _query_of(request).get("api"):
        if name not in APIS:
            raise ApiError(400, f"`api` must be one of: {', '.join(APIS)}.")
        return APIS[name]
    try:
        fields = msgspec.json.decode(request.body, type=_Telltales)
    except (msgspec.DecodeError, RecursionError):
        return APIS["chat"]  # reading the body will name the fault
    telltales = {"completions": fields.prompt, "responses": fields.input, "messages": fields.system}
    return APIS[next((name for name, field in telltales.items() if field), "chat")]


class _Telltales(msgspec.Struct):
    prompt: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    system: msgspec.Raw = msgspec.Raw()
