"""What an operator can choose about the router."""

from msgspec import Struct


class RouterSettings(Struct, frozen=True, kw_only=True):
    workers: list[str] = []
    host: str = "127.0.0.1"
    port: int = 8000
    policy: str = "cost"
    store: str | None = None  # socket of the store that all the workers share
    secret: str | None = None
    api_keys: list[str] = []
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    max_body_bytes: int = 64_000_000
    header_timeout_s: float = 10
    queue_timeout_s: float = 60
    worker_timeout_s: float = 1800
    shutdown_timeout_s: float = 30
    ping_interval_s: float = 15
    probe_interval_s: float = 1
    probe_timeout_s: float = 5

    @property
    def url(self) -> str:
        """Where a client on this machine finds the router."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{'https' if self.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}"
