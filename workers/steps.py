"""What the connector's two halves tell each other on each engine step."""

from collections import Counter
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ..proto.store import Run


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
    runs: list[Run] = field(default_factory=list)  # with block hashes for keys, as each rank has its own namespace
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
