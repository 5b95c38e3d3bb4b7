"""The checksum of a block, on disk and on the wire."""

from xxhash import xxh3_64_intdigest


def checksum(key: bytes, block: memoryview) -> int:
    """Covers the key too, so that intact bytes of another block fail: a slot may have been reused before a crash."""
    return xxh3_64_intdigest(key, xxh3_64_intdigest(block))
