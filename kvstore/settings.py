"""What an operator can choose about a store."""

from msgspec import Struct


class StoreSettings(Struct, frozen=True, kw_only=True):
    socket: str = ""
    dram_bytes: int = 0
    disk: str | None = None
    disk_bytes: int | None = None  # by default as it was, or at first half of the free space
    disk_bytes_per_day: int | None = None  # by default the size of the file system
    policy: str = "adaptive"
    ttl_s: float = 300
    max_age_s: float | None = None
    quotas: dict[str, int] = {}  # leased bytes by tenant; "*" for each one that is not named
    host: str = "127.0.0.1"
    port: int = 7400
    data_port: int = 0
    redis: str | None = None
