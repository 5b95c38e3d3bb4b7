"""The life of one request for a model: read, wait for a worker, send, and try another until the first byte."""

import asyncio
import itertools
import secrets
from time import monotonic

from .apis import API_BY_PATH, COUNT_TOKENS_PATH, Api, ApiError
from .body import Body, read_body
from .dispatcher import Dispatcher, Job
from .ledger import Ledger
from .membership import Membership
from .pacer import Pacer
from .placement import Placement
from .reply import CONNECTION_HEADERS, Reply
from .server import JSON, Client, Request
from .sessions import session_of, terms_of
from .store_link import StoreLink
from .tenants import Tenant

MAX_ATTEMPTS = 3  # so that a request which kills workers cannot kill them all
LEADER_POLL_S = 0.02
COUNT_TIMEOUT_S = 60
NOT_FORWARDED = CONNECTION_HEADERS | {
    b"host",
    b"authorization",
    b"x-api-key",
    b"cookie",
    b"content-type",
    b"content-encoding",
    b"accept-encoding",
    b"expect",
}


def read_job(api: Api, request: Request, tenant: Tenant, ticket: str | None = None) -> tuple[Job, Body]:
    body = read_body(api, request.body, tenant, terms_of(request.headers, ticket, tenant.name) if ticket else None)
    session = session_of(request.headers, body.prompt.links[0])
    return Job(tenant.name, body.model, body.prompt, session, body.streams, body.output_limit), body


class Relay:
    def __init__(
        self,
        dispatcher: Dispatcher,
        membership: Membership,
        ledger: Ledger,
        credentials: bytes,
        stores: StoreLink | None,
    ) -> None:
        self._dispatcher = dispatcher
        self._membership = membership
        self._ledger = ledger
        self._credentials = credentials
        self._stores = stores
        self._ids = map(f"{secrets.token_hex(6)}-{{:x}}".format, itertools.count())
        self.admitted_streams: set[Reply] = set()
        self._pacer = Pacer(self.admitted_streams)

    async def generate(self, tenant: Tenant, request: Request, client: Client) -> None:
        api, request_id, arrived = API_BY_PATH[request.path], next(self._ids), monotonic()
        job, body = read_job(api, request, tenant, request_id if self._stores else None)

        def drop_request() -> None:  # thousands of open streams must not each keep their prompt
            body.for_worker.clear()
            job.prompt.drop_text()
            client.release_body()

        reply = Reply(api, client, self._pacer, body.hides_usage, drop_request)
        entry = self._ledger.open(request_id, tenant.name, api.name)
        try:
            while True:
                placement = self._dispatcher.submit(job, monotonic()) or await self._wait_for_room(job)
                self._ledger.place(entry, placement)
                is_answered = False
                try:
                    is_answered = await self._attempt(job, placement, request, body, reply, request_id)
                finally:
                    self.admitted_streams.discard(reply)
                    usage = reply.usage() if is_answered else None
                    self._dispatcher.finish(placement, monotonic(), usage, is_answered and reply.status == 200)
                    self._ledger.settle(entry, placement, usage, arrived)
                if is_answered:
                    if reply.status == 200:
                        self._membership.note_success(*job.avoid)
                    if self._stores and reply.calls_tool:
                        self._stores.waiting_on_tools.append(request_id)
                    return
                if reply.has_relayed:
                    raise ApiError(502, "The worker failed in the middle of its reply. Send the request again.")
                if len(job.avoid) == MAX_ATTEMPTS:
                    raise ApiError(502, f"{MAX_ATTEMPTS} workers failed the request.")
        except ApiError as error:
            reply.fail(error)
        finally:
            self._ledger.close(entry, reply.status)

    async def count_tokens(self, tenant: Tenant, request: Request, client: Client) -> None:
        """Needs no room in a cache, so it does not queue."""
        job, body = read_job(API_BY_PATH[b"/v1/messages"], request, tenant)
        for _ in range(MAX_ATTEMPTS):
            worker = self._dispatcher.consider(job, monotonic())[1].worker
            upstream = self._membership.members[worker.name].upstream
            try:
                async with asyncio.timeout(COUNT_TIMEOUT_S):
                    answer = await upstream.fetch(b"POST", COUNT_TOKENS_PATH, self._headers(request), body.for_worker)
                return client.reply(*answer)
            except OSError:
                job.avoid += (worker,)
        raise ApiError(502, f"{MAX_ATTEMPTS} workers failed the request.")

    async def _wait_for_room(self, job: Job) -> Placement:
        woken = asyncio.Event()
        job.wake = woken.set
        try:
            if not job.outcome:
                await woken.wait()
        except asyncio.CancelledError:
            self._dispatcher.withdraw(job)
            if isinstance(job.outcome, Placement):
                self._dispatcher.finish(job.outcome, monotonic(), None, False)
            raise
        if isinstance(job.outcome, ApiError):
            raise job.outcome
        assert job.outcome
        return job.outcome

    async def _attempt(
        self, job: Job, placement: Placement, request: Request, body: Body, reply: Reply, request_id: str
    ) -> bool:
        worker = placement.worker
        job.avoid += (worker,)
        if not (member := self._membership.members.get(worker.name)):
            return False
        labels = f"x-kvlane-worker: {worker.name}\r\nx-kvlane-reason: {placement.reason}\r\n"
        labels += f"x-kvlane-request-id: {request_id}\r\n"
        may_retry = len(job.avoid) < MAX_ATTEMPTS and self._dispatcher.has_untried(job)
        outcome = reply.expect(placement, labels.encode(), may_retry)
        if job.streams:
            self.admitted_streams.add(reply)
        if placement.cost.wait_s:
            await _wait_for_leader(placement)
        try:
            connection = member.upstream.reuse() or await member.upstream.connect()
        except OSError as error:
            self._membership.eject(member, error.strerror or "it accepts no connection")
            return False
        connection.send(b"POST", request.path, self._headers(request), body.for_worker, reply)
        try:
            return await outcome
        finally:
            connection.abandon(reply)

    def _headers(self, request: Request) -> bytes:
        own = [b"%b: %b\r\n" % header for header in request.headers.items() if header[0] not in NOT_FORWARDED]
        return b"".join(own) + JSON + self._credentials


async def _wait_for_leader(placement: Placement) -> None:
    """Until the prefix is in the pool, or for twice as long as that should have taken."""
    leader, deadline = (
        placement.need.lineage.leader,
        placement.sent_at + 2 * placement.cost.wait_s + placement.cost.queue_s,
    )
    while leader and leader.is_pending(now := monotonic()) and now < deadline:
        await asyncio.sleep(LEADER_POLL_S)
    await asyncio.sleep(LEADER_POLL_S)  # the last blocks are saved just after the first token
    placement.sent_at = monotonic()
