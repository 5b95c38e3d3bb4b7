"""Passes a worker's reply on to the client as it arrives, and notes its first token and its usage."""

import asyncio
import re
from collections import deque
from collections.abc import Callable

from ..proto.edits import USAGE_KEY, Edit, edited_events, edited_reply
from .apis import Api, ApiError
from .events import ERROR_STARTS, USAGE_ONLY_EVENT, WholeEvents
from .pacer import Pacer
from .placement import Placement
from .server import Client
from .upstream import Connection
from .usage import Usage, find_usage

CONNECTION_HEADERS = frozenset({b"connection", b"keep-alive", b"transfer-encoding", b"content-length", b"upgrade"})
EVENT_STREAM = b"text/event-stream"
KEPT_BYTES = 4096  # of the reply's start and end, where usage is
MAX_EDITED_BYTES = 64 << 20
ID = re.compile(rb'"id": ?"([\w.:-]{1,200})"')


class Reply:
    """One for each request. It listens to one worker after another, until one of them has sent something."""

    def __init__(
        self, api: Api, client: Client, pacer: Pacer, hides_usage: bool, drop_request: Callable[[], None]
    ) -> None:
        self._api = api
        self._client = client
        self._pacer = pacer
        self._heard_at = 0.0
        self._hides_usage = hides_usage
        self._drop_request = drop_request
        self._first = b""
        self._latest: deque[bytes] = deque(maxlen=3)
        self._client_has_stream = False
        self._is_active = True  # has written since the last call of `keep_alive`
        self.has_relayed = False  # after which no other worker can take over
        self.status = 0
        self.calls_tool = False
        self.edits: list[Edit] = []  # made to a successful reply

    def expect(self, placement: Placement, labels: bytes, may_retry: bool) -> "asyncio.Future[bool]":
        """The result tells whether the client has been given this worker's whole reply."""
        self._placement, self._labels, self._may_retry = placement, labels, may_retry
        self._events: WholeEvents | None = None  # if this worker's reply is a stream
        self._awaits_token = False
        self._unedited = bytearray()
        self._outcome: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        return self._outcome

    def usage(self) -> Usage | None:
        return find_usage(self._first, b"".join(self._latest)) if self.status == 200 else None

    def has_seen_last_event(self) -> bool:
        return bool(self._events) and self._api.end_mark in b"".join(self._latest)

    def id(self) -> str | None:
        return found[1].decode() if (found := ID.search(self._first)) else None

    def keep_alive(self) -> None:
        """Pings a stream that has been silent since the last call."""
        if not self._is_active and not self._outcome.done():
            if not self._client.has_begun_reply:
                self._client_has_stream = True
                headers = b"content-type: %b\r\n%b" % (EVENT_STREAM, self._labels)
                self._client.write(self._api.ping, self._client.head(200, headers, None))
            elif self._client_has_stream:
                self._client.write(self._api.ping)
        self._is_active = False

    def fail(self, error: ApiError) -> None:
        self.status = self._api.status_of(error)
        if not self._client.has_begun_reply:
            self._client.reply_error(error)
        elif self._client_has_stream:
            self._client.write(self._pacer.take(self._client) + self._api.error_event(error), last=True)
        else:
            self._client.abort()

    def on_reply(self, connection: Connection, data: bytes, is_last: bool) -> None:
        if self._outcome.done():
            return
        head = b""
        if not self.has_relayed and self._events is None and _is_stream(connection):
            self._events, self._awaits_token = WholeEvents(), True
        if self._events and not ((data := self._events.take(data, is_last)) or is_last):
            return
        if self.edits and connection.status == 200:
            if (edited := self._edited(connection, data, is_last)) is None:
                return
            data = edited
        if not self.has_relayed and (head := self._begin(connection, data)) is None:
            return
        self._latest.append(data[-KEPT_BYTES:])
        self._is_active = True
        if self._api.tool_mark in data:
            self.calls_tool = True
        if self._events:
            if self._hides_usage and USAGE_KEY in data:
                data = USAGE_ONLY_EVENT.sub(b"", data)
            gap_s, self._heard_at = connection.heard_at - self._heard_at, connection.heard_at
            if self._awaits_token:
                if self._api.first_token_mark in data:
                    self._awaits_token = False
                    self._placement.first_token(connection.heard_at)
            elif not is_last and self._pacer.holds(self._client, data, gap_s):
                return
        self._client.write(self._pacer.take(self._client) + data, head, is_last)
        if is_last:
            if self._events and any(end.startswith(ERROR_STARTS) for end in self._latest):
                self.status = 502
            self._outcome.set_result(True)

    def on_broken(self, connection: Connection) -> None:
        if connection.ends_by_closing and self.has_relayed and (not self._events or self.has_seen_last_event()):
            self.on_reply(connection, b"", True)
        elif not self._outcome.done():
            self._outcome.set_result(False)

    def _edited(self, connection: Connection, data: bytes, is_last: bool) -> bytes | None:
        """None while an unstreamed reply is still arriving."""
        if self._events:
            return edited_events(data, *self.edits)
        self._unedited += data
        if is_last:
            data = edited_reply(bytes(self._unedited), *self.edits)
            connection.headers[b"content-length"] = b"%d" % len(data)
            return data
        if len(self._unedited) <= MAX_EDITED_BYTES:
            return None
        self.edits = []
        return bytes(self._unedited)

    def _begin(self, connection: Connection, data: bytes) -> bytes | None:
        """The head to send with the first bytes, or None if they are not to be sent."""
        client, status = self._client, connection.status
        # A stream's 200 is sent before the engine is asked, so a dead engine shows in the first event.
        if self._may_retry and (status >= 500 or (self._events and data.startswith(ERROR_STARTS))):
            self._outcome.set_result(False)
            return None
        if client.has_begun_reply and not self._events:  # a ping has promised a stream
            text = data[:2000].decode(errors="replace")
            self.fail(ApiError(max(status, 400), f"The worker answered {status}: {text}"))
            self._outcome.set_result(True)
            return None
        self.has_relayed, self.status, self._first = True, status, data[:KEPT_BYTES]
        self._client_has_stream = bool(self._events)
        self._drop_request()
        client.source = connection.transport
        if client.has_begun_reply:
            return b""
        headers = [b"%b: %b\r\n" % pair for pair in connection.headers.items() if pair[0] not in CONNECTION_HEADERS]
        length = None if self._events else connection.headers.get(b"content-length")
        return client.head(status, b"".join(headers) + self._labels, int(length) if length else None)


def _is_stream(connection: Connection) -> bool:
    return connection.headers.get(b"content-type", b"").startswith(EVENT_STREAM)
