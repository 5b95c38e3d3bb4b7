"""Joins the tokens of fast streams into fewer writes, when there are many streams.

Most of what a token costs the router is its write. Only a stream that gets tokens faster than one in 10 ms is held, and
for no longer than that. A first token, and the streams of a quiet router, are never held.
"""

import asyncio
from collections.abc import Sized

from .server import Client

INTERVAL_S = 0.01
CROWD = 8  # streams


class Pacer:
    def __init__(self, streams: Sized) -> None:
        self._streams = streams
        self._held: dict[Client, bytes] = {}
        self._is_due = False

    def holds(self, client: Client, data: bytes, since_last_token_s: float) -> bool:
        """If so, it writes the data itself, soon."""
        if since_last_token_s >= INTERVAL_S or len(self._streams) < CROWD:
            return False
        self._held[client] = self._held.get(client, b"") + data
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(INTERVAL_S, self._flush)
        return True

    def take(self, client: Client) -> bytes:
        """What has been held, which must be written before anything else."""
        return self._held.pop(client, b"")

    def _flush(self) -> None:
        held, self._held, self._is_due = self._held, {}, False
        for client, data in held.items():
            client.write(data)
