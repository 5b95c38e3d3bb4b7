"""The store's process: owns the pool's memory and serves its Unix socket. It never touches a block's bytes.

The pool is a memfd. It has no name, so the kernel frees it when the last process that maps it is gone.
"""

import asyncio
import contextlib
import hmac
import os
import secrets
import socket
from collections import deque
from itertools import islice
from pathlib import Path

import msgspec

from ..proto import store as wire
from ..proto.receipts import Receipt
from .pool import Hold, Pool

MAX_CLIENTS = 1000
MAX_RECEIPTS = 20_000
HELLO_TIMEOUT_S = 5.0
# A killed worker's socket can close while its GPU is still writing, so its slots are not reused at once.
DEAD_WRITER_DELAY_S = 3.0


class Daemon:
    def __init__(self, pool_bytes: int, secret: str) -> None:
        self._secret = secret.encode()
        self._pool = Pool(pool_bytes)
        self._welcome = wire.Welcome(secrets.token_hex(8), pool_bytes)
        self._memfd = os.memfd_create("kvlane-pool")
        os.ftruncate(self._memfd, pool_bytes)
        self._receipts: deque[Receipt] = deque(maxlen=MAX_RECEIPTS)
        self._receipts_ever = 0
        self._clients = 0

    async def serve(self, path: Path) -> None:
        """Runs until cancelled."""
        server = await asyncio.start_unix_server(self._attend, path)
        path.chmod(0o600)
        try:
            await asyncio.Future()
        finally:
            server.close()
            path.unlink(missing_ok=True)

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients += 1
        hold = Hold()
        try:
            self._greet(await asyncio.wait_for(_receive(reader), HELLO_TIMEOUT_S), writer)
            while True:
                reply, hold = self._answer(await _receive(reader), hold)
                writer.write(wire.frame(reply))
                await writer.drain()
        except (ValueError, msgspec.DecodeError) as error:
            writer.write(wire.frame(wire.Refused(str(error))))
        except (OSError, EOFError, asyncio.CancelledError):
            pass
        finally:
            self._clients -= 1
            asyncio.get_running_loop().call_later(DEAD_WRITER_DELAY_S if hold.drafts else 0, self._pool.release, hold)
            with contextlib.suppress(OSError):
                writer.close()

    def _greet(self, hello: wire.Request, writer: asyncio.StreamWriter) -> None:
        if not isinstance(hello, wire.Hello) or not hmac.compare_digest(hello.secret.encode(), self._secret):
            raise ValueError("the cluster's secret is wrong or missing")
        if self._clients > MAX_CLIENTS:
            raise ValueError(f"the store already has {MAX_CLIENTS} clients")
        # Streams cannot carry a descriptor. Nothing has been written yet, so going round them keeps the order.
        with socket.socket(fileno=os.dup(writer.get_extra_info("socket").fileno())) as raw:
            socket.send_fds(raw, [wire.frame(self._welcome)], [self._memfd] if hello.wants_pool else [])

    def _answer(self, request: wire.Request, hold: Hold) -> tuple[wire.Reply, Hold]:
        """The reply, and what the client holds after it."""
        match request:
            case wire.Match(chains):
                return wire.Matched([self._pool.match(keys) for keys in chains]), hold
            case wire.Pin() | wire.Reserve() if hold.pinned or hold.drafts:
                raise ValueError("the previous grant was neither committed nor released")
            case wire.Pin(keys):
                hold = self._pool.pin(keys)
                return wire.Grant(hold.offsets), hold
            case wire.Reserve(keys, parents, block_bytes):
                if block_bytes <= 0 or len(keys) != len(parents):
                    raise ValueError("a reservation needs a positive size and one parent for each key")
                hold = self._pool.reserve(keys, parents, block_bytes)
                return wire.Grant(hold.offsets), hold
            case wire.Commit():
                self._pool.commit(hold)
            case wire.Release():
                self._pool.release(hold)
            case wire.Deposit(receipts):
                self._receipts.extend(receipts)
                self._receipts_ever += len(receipts)
            case wire.Collect(cursor):
                fresh = list(islice(reversed(self._receipts), max(0, self._receipts_ever - cursor)))
                return wire.Report(self._pool.stats(), fresh[::-1], self._receipts_ever), hold
            case wire.Hello():
                raise ValueError("Hello was sent twice")
        return wire.Done(), hold


async def _receive(reader: asyncio.StreamReader) -> wire.Request:
    return wire.decode_request(await wire.read_payload(reader))
