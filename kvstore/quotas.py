"""How many bytes are under lease, and how many more a request may lease. No I/O."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from ..proto.leases import Terms

LONG_SHARE = 0.5  # of the store, for TTLs past the default. More could starve ordinary traffic for a day.
ANY_TENANT = "*"

Span = tuple[int, Terms | None]  # blocks, and the terms of their lease if it is live


class Quotas:
    def __init__(self, capacity: int, by_tenant: Mapping[str, int], default_ttl_s: float) -> None:
        self.leased = Counter[str]()
        self._capacity = capacity
        self._by_tenant = by_tenant
        self._default_ttl_s = default_ttl_s
        self._long_bytes = 0

    @property
    def fill(self) -> float:
        return self.leased.total() / self._capacity

    @property
    def is_tight(self) -> bool:
        return any(size > self.room_for(tenant) for tenant, size in self.leased.items())

    def charge(self, terms: Terms, size: int) -> None:
        self.leased[terms.tenant] += size
        if not self.leased[terms.tenant]:
            del self.leased[terms.tenant]
        self._long_bytes += size * self._is_long(terms)

    def room_for(self, tenant: str) -> float:
        return max(0, self._by_tenant.get(tenant, self._by_tenant.get(ANY_TENANT, math.inf)) - self.leased[tenant])

    def ttl_allowed(self, terms: Terms, prompt: Sequence[Span], block_bytes: int) -> float | None:
        if not self._is_long(terms):
            return terms.ttl_s
        added = block_bytes * sum(blocks for blocks, held in prompt if not (held and self._is_long(held)))
        return terms.ttl_s if self._long_bytes + added <= LONG_SHARE * self._capacity else self._default_ttl_s

    def blocks_allowed(self, tenant: str, prompt: Sequence[Span], block_bytes: int) -> int:
        """How many of the prompt's leading blocks may be leased. Renewing a live lease is free."""
        room, covered = self.room_for(tenant), 0
        for blocks, held in prompt:
            if not (held and held.tenant == tenant):
                if blocks * block_bytes > room:
                    return covered + int(room // block_bytes)
                room -= blocks * block_bytes
            covered += blocks
        return covered

    def _is_long(self, terms: Terms) -> bool:
        return (terms.ttl_s or 0) > self._default_ttl_s
