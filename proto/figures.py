"""What a store reports about itself. The stats API shows these records as they are."""

from typing import Literal

from msgspec import Struct, field

from .receipts import Receipt

Cause = Literal["purged", "max_age", "abandoned", "expired", "demoted", "broken"]
Route = Literal["disk_read", "disk_write", "peer_read", "peer_sent"]


class TierFigures(Struct):
    capacity_bytes: int
    used_bytes: int = 0
    blocks: int = 0
    saved_blocks: int = 0
    loaded_blocks: int = 0
    evicted_blocks: int = 0
    evictions: dict[Cause, int] = field(default_factory=dict)


class TransferFigures(Struct):
    transfers: int = 0
    failures: int = 0
    bytes: int = 0
    seconds: float = 0.0
    bytes_per_s: float = 0.0  # lately


class LeaseFigures(Struct):
    policy: str
    lifetime_s: float  # of a request that names no TTL
    live: int
    leased_bytes: int
    leased_bytes_by_tenant: dict[str, int]
    broken: int
    broken_bytes: int
    cut: int  # given less than was asked, because of a quota


class WriteFigures(Struct):
    budget_left_bytes: int
    waiting: int
    skipped: dict[str, int]  # chains, by reason


class NodeFigures(Struct):
    address: str
    pool_id: str
    dram: TierFigures
    disk: TierFigures | None
    disk_writes: WriteFigures | None
    transfers: dict[Route, TransferFigures]
    leases: LeaseFigures
    peers: list[str]
    is_draining: bool
    problems: list[str]


class Report(Struct):
    figures: NodeFigures
    receipts: list[Receipt]
    cursor: int
