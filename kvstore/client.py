"""A blocking connection to the store, for one thread.

Connections are not shared between threads: closing one releases its grant, which is safe only when its own thread
is not in the middle of a copy.
"""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import msgspec

from ..proto import store as wire
from ..proto.receipts import Receipt

TIMEOUT_S = 2.0
# A dead store refuses at once, but each call to a hung one costs a whole timeout.
PAUSE_AFTER_TIMEOUT_S = 15.0
POLL_SHARE = 0.05  # of the time waited so far
MAX_POLL_INTERVAL_S = 0.05

R = TypeVar("R", bound=wire.Message)


def poll_interval_s(waited_s: float) -> float:
    """How long to wait before asking again about a lookup that is fetching."""
    return min(POLL_SHARE * waited_s, MAX_POLL_INTERVAL_S)


class StoreUnavailable(Exception):
    """The call failed. The next one connects again."""


class StoreClient:
    def __init__(self, path: str, secret: str) -> None:
        self._path = path
        self._secret = secret
        self._socket: socket.socket | None = None
        self._pool_id = ""
        self._paused_until = 0.0

    def look_up(self, request: wire.Lookup | wire.Poll) -> wire.Found | wire.Fetching:
        return self._call(request, (wire.Found, wire.Fetching))

    def deposit(self, receipts: list[Receipt]) -> None:
        self._call(wire.Deposit(receipts), wire.Done)

    @contextmanager
    def granted(self, request: wire.Pin | wire.Reserve, pool_id: str) -> Iterator[list[int | None]]:
        """Yields offsets into the pool `pool_id`. Reserved blocks are published only if the body succeeds."""
        offsets = self._call(request, wire.Grant).offsets
        try:
            if pool_id != self._pool_id:
                raise StoreUnavailable("the store has restarted with a new pool")
            yield offsets
        except BaseException:
            self.close()
            raise
        self._call(wire.Commit() if isinstance(request, wire.Reserve) else wire.Release(), wire.Done)

    def open_pool(self) -> tuple[wire.Welcome, int]:
        """Connects afresh. The caller must close the pool's descriptor."""
        self.close()
        with self._failing_cleanly():
            _, welcome, (descriptor,) = self._connect(wants_pool=True)
        return welcome, descriptor

    def is_connected(self) -> bool:
        if self._socket is None:
            return False
        self._socket.setblocking(False)
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK))
        except OSError as error:
            return isinstance(error, BlockingIOError)
        finally:
            self._socket.settimeout(TIMEOUT_S)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def _call(self, request: wire.Request, expected: type[R] | tuple[type[R], ...]) -> R:
        with self._failing_cleanly():
            # Only a grant is tied to its connection; any other call may go to a restarted store.
            if isinstance(request, wire.Commit | wire.Release) or self.is_connected():
                connection = self._socket
                assert connection
            else:
                connection, _, _ = self._connect(wants_pool=False)
            return _exchange(connection, request, expected)[0]

    def _connect(self, wants_pool: bool) -> tuple[socket.socket, wire.Welcome, list[int]]:
        self.close()
        if time.monotonic() < self._paused_until:
            raise StoreUnavailable("the store did not answer a moment ago")
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(TIMEOUT_S)
        self._socket.connect(self._path)
        welcome, descriptors = _exchange(self._socket, wire.Hello(self._secret, wants_pool), wire.Welcome)
        self._pool_id = welcome.pool_id
        return self._socket, welcome, descriptors

    @contextmanager
    def _failing_cleanly(self) -> Iterator[None]:
        try:
            yield
        except (OSError, msgspec.DecodeError) as error:
            self.close()
            if isinstance(error, TimeoutError):
                self._paused_until = time.monotonic() + PAUSE_AFTER_TIMEOUT_S
            raise StoreUnavailable(f"{self._path}: {error}") from error


def _exchange(
    connection: socket.socket, request: wire.Request, expected: type[R] | tuple[type[R], ...]
) -> tuple[R, list[int]]:
    connection.sendall(wire.frame(request))
    start, descriptors, _, _ = socket.recv_fds(connection, wire.FRAME_HEADER.size, 1)
    header = start + _read(connection, wire.FRAME_HEADER.size - len(start))
    reply = wire.decode_reply(_read(connection, wire.payload_length(header)))
    if not isinstance(reply, expected):
        raise ConnectionError(f"the store answered {reply}")
    return reply, descriptors


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := connection.recv(size - len(data))):
            raise ConnectionError("the store closed the connection")
        data += piece
    return data
