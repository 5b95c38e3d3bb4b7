"""What a store and its clients say over the Unix socket: length-prefixed msgpack, one reply to each request.

Block bytes never cross the socket. A client is granted offsets into the shared pool and copies them itself:

    save:  Reserve -> Grant, copy in,  Commit
    load:  Pin     -> Grant, copy out, Release

A connection holds at most one grant, and loses it when it closes.
"""

import asyncio
import struct

import msgspec
from msgspec import Struct

from .receipts import Receipt

SLOT_ALIGNMENT = 4096
MAX_FRAME_BYTES = 16 << 20
FRAME_HEADER = struct.Struct("<I")


class Message(Struct, tag=True, array_like=True):
    pass


class Hello(Message):
    """Opens every connection. Answered by Welcome, with the pool's file descriptor attached if asked for."""

    secret: str
    wants_pool: bool = False


class Welcome(Message):
    pool_id: str  # new with each start of the store: offsets mean nothing in another pool
    pool_bytes: int


class Match(Message):
    """How many leading blocks of each chain are held? Counts as a use of them."""

    chains: list[list[bytes]]


class Matched(Message):
    counts: list[int]


class Pin(Message):
    """Asks to read consecutive blocks of one chain. All are granted, or none."""

    keys: list[bytes]


class Reserve(Message):
    """Asks for a slot for each block. A parent is None, a held block, or an earlier one of this batch."""

    keys: list[bytes]
    parents: list[bytes | None]
    block_bytes: int


class Grant(Message):
    """One pool offset for each key asked for, or None where there is nothing to copy."""

    offsets: list[int | None]


class Commit(Message):
    """The reserved slots are written: publish them."""


class Release(Message):
    """Gives the grant back. Reserved slots are dropped."""


class Deposit(Message):
    receipts: list[Receipt]


class Done(Message):
    pass


class Collect(Message):
    """Asks for the figures, and for receipts from number `cursor` on."""

    cursor: int


class PoolStats(Struct):
    capacity_bytes: int
    used_bytes: int
    blocks: int
    saved_blocks: int
    loaded_blocks: int
    evicted_blocks: int


class Report(Message):
    stats: PoolStats
    receipts: list[Receipt]
    cursor: int


class Refused(Message):
    """The last message on a connection."""

    reason: str


Request = Hello | Match | Pin | Reserve | Commit | Release | Deposit | Collect
Reply = Welcome | Matched | Grant | Done | Report | Refused

decode_request = msgspec.msgpack.Decoder(Request).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode


def frame(message: Message) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return FRAME_HEADER.pack(len(payload)) + payload


def payload_length(header: bytes) -> int:
    (length,) = FRAME_HEADER.unpack(header)
    if length > MAX_FRAME_BYTES:
        raise msgspec.DecodeError(f"a frame of {length} bytes is over the limit of {MAX_FRAME_BYTES}")
    return length


async def read_payload(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(payload_length(await reader.readexactly(FRAME_HEADER.size)))
