"""What the connector's two halves tell each other on each engine step."""

from collections import Counter
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


@dataclass
class RankIdentity(KVConnectorHandshakeMetadata):
    namespace: bytes


@dataclass
class Load:
    request_id: str
    hashes: list[bytes]
    blocks: list[int]


@dataclass
class Save:
    """All the blocks that one step completes, of all its requests."""

    number: int
    hashes: list[bytes] = field(default_factory=list)
    parents: list[bytes | None] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)


@dataclass
class StepOrders(KVConnectorMetadata):
    loads: list[Load] = field(default_factory=list)
    save: Save | None = None


@dataclass
class FinishedSaves(KVConnectorWorkerMetadata):
    ranks_by_number: Counter[int]

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "FinishedSaves":
        assert isinstance(other, FinishedSaves)
        return FinishedSaves(self.ranks_by_number + other.ranks_by_number)
