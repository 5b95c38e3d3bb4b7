"""What stores keep in Redis. All of it expires, and the stores can write all of it again.

    PREFIX members        the set of the stores' addresses
    PREFIX alive:ADDRESS  that store's Member, signed, for as long as it sends heartbeats; LEFT after a clean stop
    PREFIX held:KEY       the addresses of the last three stores to announce that block, with spaces between

PREFIX is derived from the cluster's secret, so clusters can share a Redis. Only signed members are ever called, so
whoever else can write to Redis can cause misses, but cannot supply blocks.
"""

import hmac

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_digest

from .secret import derived

SIGNATURE_BYTES = 32
LEFT = b"left"


class Member(Struct, frozen=True):
    address: str
    pool_id: str  # new with each start
    is_draining: bool


class Schema:
    def __init__(self, secret: str) -> None:
        self._signing_key = derived(secret, b"member records")
        self._prefix = b"kvlane:1:%b:" % derived(secret, b"redis prefix").hex()[:8].encode()
        self.members = self._prefix + b"members"

    def alive(self, address: bytes) -> bytes:
        return self._prefix + b"alive:" + address

    def held(self, key: bytes) -> bytes:
        return self._prefix + b"held:" + xxh3_64_digest(key)

    def sign(self, member: Member) -> bytes:
        record = msgspec.msgpack.encode(member)
        return hmac.digest(self._signing_key, record, "sha256") + record

    def verify(self, signed: bytes) -> Member | None:
        signature, record = signed[:SIGNATURE_BYTES], signed[SIGNATURE_BYTES:]
        is_ours = hmac.compare_digest(signature, hmac.digest(self._signing_key, record, "sha256"))
        return msgspec.msgpack.decode(record, type=Member) if is_ours else None
