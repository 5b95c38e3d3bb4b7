"""Passes a worker's reply on to the client as it arrives, and notes its first token and its usage."""

import asyncio
from collections import deque
from collections.abc import Callable

from .apis import Api, ApiError
from .placement import Placement
from .server import Client
from .upstream import Connection
from .usage import Usage, find_usage

CONNECTION_HEADERS = frozenset({b"connection", b"keep-alive", b"transfer-encoding", b"content-length", b"upgrade"})
EVENT_STREAM = b"text/event-stream"
KEPT_BYTES = 4096  # of the reply's start and end, where usage is


class Reply:
    """One for each request. It listens to one worker after another, until one of them has sent something."""

    def __init__(self, api: Api, client: Client, drop_request: Callable[[], None]) -> None:
        self._drop_request = drop_request
        self._api = api
        self._client = client
        self._first = b""
        self._latest: deque[bytes] = deque(maxlen=3)
        self._is_stream = False
        self._is_active = True  # has written since the last call of `keep_alive`
        self.has_relayed = False  # after which no other worker can take over
        self.status = 0

    def expect(self, placement: Placement, headers: bytes, may_retry: bool) -> "asyncio.Future[bool]":
        """The result tells whether the client has been given this worker's whole reply."""
        self._placement, self._headers, self._may_retry = placement, headers, may_retry
        self._awaits_token = True
        self._outcome: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        return self._outcome

    def usage(self) -> Usage | None:
        return find_usage(self._first, b"".join(self._latest)) if self.status == 200 else None

    def keep_alive(self) -> None:
        """Pings a stream that has been silent since the last call, if it stands between two events."""
        client = self._client
        if not self._is_active and not self._outcome.done():
            if not client.has_begun_reply:
                self._is_stream = True
                client.write(
                    self._api.ping, client.head(200, b"content-type: %b\r\n%b" % (EVENT_STREAM, self._headers), None)
                )
            elif self._is_stream and self._is_between_events():
                client.write(self._api.ping)
        self._is_active = False

    def fail(self, error: ApiError) -> None:
        self.status = self._api.status_of(error)
        if not self._client.has_begun_reply:
            self._client.reply_error(error)
        elif self._is_stream:
            gap = b"" if self._is_between_events() else b"\n\n"
            self._client.write(gap + self._api.error_event(error), last=True)
        else:
            self._client.abort()

    def on_reply(self, connection: Connection, data: bytes, is_last: bool) -> None:
        if self._outcome.done():
            return
        head = b"" if self.has_relayed else self._begin(connection, data)
        if head is None:
            return
        if data:
            self._latest.append(data[-KEPT_BYTES:])
            self._is_active = True
            if self._awaits_token and self._api.first_token_mark in data:
                self._awaits_token = False
                self._placement.first_token(connection.heard_at)
        self._client.write(data, head, is_last)
        if is_last:
            self._outcome.set_result(True)

    def on_broken(self, connection: Connection) -> None:
        if (
            connection.ends_by_closing
            and (not self._is_stream or self._api.end_mark in b"".join(self._latest))
            and self.has_relayed
        ):
            self.on_reply(connection, b"", True)
        elif not self._outcome.done():
            self._outcome.set_result(False)

    def _begin(self, connection: Connection, data: bytes) -> bytes | None:
        """The head to send with the first bytes, or None if they are not to be sent."""
        client, status = self._client, connection.status
        if status >= 500 and self._may_retry:
            self._outcome.set_result(False)
            return None
        is_stream = connection.headers.get(b"content-type", b"").startswith(EVENT_STREAM)
        if client.has_begun_reply and not is_stream:  # a ping has promised a stream
            self.fail(
                ApiError(max(status, 400), f"The worker answered {status}: {data[:2000].decode(errors='replace')}")
            )
            self._outcome.set_result(True)
            return None
        self.has_relayed, self.status, self._first = True, status, data[:KEPT_BYTES]
        self._is_stream = self._awaits_token = is_stream
        self._drop_request()
        client.source = connection.transport
        if client.has_begun_reply:
            return b""
        headers = [
            b"%b: %b\r\n" % header for header in connection.headers.items() if header[0] not in CONNECTION_HEADERS
        ]
        length = connection.headers.get(b"content-length")
        return client.head(status, b"".join(headers) + self._headers, int(length) if length else None)

    def _is_between_events(self) -> bool:
        return not self._latest or self._latest[-1].endswith(b"\n\n")
