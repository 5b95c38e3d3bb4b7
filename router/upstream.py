"""HTTP connections to one worker, kept alive between requests."""

import asyncio
import re
from collections.abc import Sequence
from time import monotonic
from typing import Protocol, cast
from urllib.parse import urlsplit

import httptools

from ..proto.errors import UserError

CONNECT_TIMEOUT_S = 3
# vLLM closes an idle connection after 5 s. Staying well short of that avoids sending into one as it closes.
REUSE_WITHIN_S = 3
MAX_IDLE = 256
MAX_FETCH_BYTES = 16 << 20
SPEC = re.compile(r"(?:(?P<name>[\w.-]{1,64})=)?(?P<url>https?://[\w.:\[\]-]+)(?:/v1)?/?", re.ASCII | re.IGNORECASE)


class Listener(Protocol):
    def on_reply(self, connection: "Connection", data: bytes, is_last: bool) -> None:
        """Called once for each read from the socket, with the body bytes that it held."""

    def on_broken(self, connection: "Connection") -> None: ...


class Upstream:
    def __init__(self, spec: str) -> None:
        """`spec` is URL or NAME=URL."""
        try:
            if not (form := SPEC.fullmatch(spec.strip())):
                raise ValueError
            self.url = form["url"].lower()
            address = urlsplit(self.url)
            self._uses_tls = address.scheme == "https"
            if not (address.hostname or "").encode("idna"):  # raises for an empty or overlong label
                raise ValueError
            self._address = (address.hostname or "", address.port or (443 if self._uses_tls else 80))
        except ValueError:
            raise UserError(f"{spec[:200]!r} is not a worker's address. Write it as http://HOST:PORT.") from None
        self.name = form["name"] or self.url
        self.host_header = b"host: %b\r\n" % address.netloc.encode()
        self.idle: dict[Connection, float] = {}
        self.busy: set[Connection] = set()

    def reuse(self) -> "Connection | None":
        while self.idle:
            connection, since = self.idle.popitem()
            if monotonic() - since < REUSE_WITHIN_S and not connection.transport.is_closing():
                return connection
            connection.transport.close()
        return None

    async def connect(self) -> "Connection":
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            loop = asyncio.get_running_loop()
            return (await loop.create_connection(lambda: Connection(self), *self._address, ssl=self._uses_tls or None))[
                1
            ]

    async def fetch(
        self, method: bytes, path: bytes, headers: bytes, body: Sequence[bytes | memoryview] = ()
    ) -> tuple[int, bytes]:
        """A whole small reply. Raises OSError if there is none."""
        connection, collector = self.reuse() or await self.connect(), _Collector()
        connection.send(method, path, headers, body, collector)
        try:
            return await collector.result
        finally:
            connection.abandon(collector)

    def close_idle(self) -> None:
        for connection in list(self.idle):
            connection.transport.close()


class Connection(asyncio.Protocol):
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._parser = httptools.HttpResponseParser(self)
        self._listener: Listener | None = None
        self._chunks: list[bytes] = []
        self._is_complete = self._keep_alive = False
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.heard_at = 0.0

    def send(
        self, method: bytes, target: bytes, headers: bytes, body: Sequence[bytes | memoryview], listener: Listener
    ) -> None:
        self._listener, self._is_complete, self.status, self.headers = listener, False, 0, {}
        self.heard_at = monotonic()
        if self.transport.is_closing():
            self.break_off()
            return
        self._upstream.busy.add(self)
        host, length = self._upstream.host_header, sum(map(len, body))
        head = b"%b %b HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n" % (method, target, host, headers, length)
        self.transport.writelines([head, *body])

    @property
    def ends_by_closing(self) -> bool:
        return bool(self.status) and self.headers.keys().isdisjoint((b"content-length", b"transfer-encoding"))

    def abandon(self, listener: Listener) -> None:
        """Closing is how vLLM is told to abort. Does nothing if the listener's reply has already ended."""
        if self._listener is listener:
            self._listener = None
            self.transport.abort()

    def break_off(self) -> None:
        listener, self._listener = self._listener, None
        self.transport.abort()
        if listener:
            listener.on_broken(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._upstream.idle.pop(self, None)
        self._upstream.busy.discard(self)
        self.break_off()

    def data_received(self, data: bytes) -> None:
        self.heard_at = monotonic()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.status = 0
            self.break_off()
            return
        if not (listener := self._listener):
            self.transport.abort()
        elif self._chunks or self._is_complete:
            body, self._chunks = b"".join(self._chunks), []
            if self._is_complete:
                self._listener = None
            listener.on_reply(self, body, self._is_complete)
            if self._is_complete:
                self._rest()

    def _rest(self) -> None:
        upstream, transport = self._upstream, self.transport
        upstream.busy.discard(self)
        if self._keep_alive and len(upstream.idle) < MAX_IDLE and not transport.get_write_buffer_size():
            upstream.idle[self] = self.heard_at
            transport.resume_reading()
        else:
            transport.abort()

    # Called by the parser

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self._chunks.append(data)

    def on_message_complete(self) -> None:
        self._is_complete = self.status >= 200
        self._keep_alive = self._parser.should_keep_alive()


class _Collector:
    def __init__(self) -> None:
        self.result: asyncio.Future[tuple[int, bytes]] = asyncio.get_running_loop().create_future()
        self._body = bytearray()

    def on_reply(self, connection: Connection, data: bytes, is_last: bool) -> None:
        self._body += data
        if len(self._body) > MAX_FETCH_BYTES:
            connection.status = 0
            self.on_broken(connection)
        elif is_last and not self.result.done():
            self.result.set_result((connection.status, bytes(self._body)))

    def on_broken(self, connection: Connection) -> None:
        if connection.ends_by_closing:
            self.on_reply(connection, b"", True)
        elif not self.result.done():
            self.result.set_exception(ConnectionError("the worker closed the connection without a whole reply"))
