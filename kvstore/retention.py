"""The TTL policies: how long a request's blocks are leased.

A lease has a *promise*, which nothing shortens, and a *lifetime* of at least that length, which is the policy's to
change.
"""

from dataclasses import dataclass

SHORTEST_SHARE = 1 / 5  # of the default TTL
LONGEST_SHARE = 12
TOOL_WAIT_SHARE = 2  # further lifetimes for a conversation whose tool is running
TIGHT_FILL = 0.9  # the share of the store that is leased
AMPLE_FILL = 0.5


@dataclass
class Fixed:
    """Every request is promised its own TTL, or the default."""

    default_s: float
    name = "fixed"
    gives_leases = True

    def __post_init__(self) -> None:
        self.unmarked_s = self.default_s

    def promise_s(self, ttl_s: float | None) -> float:
        return self.default_s if ttl_s is None else ttl_s

    def lifetime_s(self, ttl_s: float | None, waits_on_tool: bool) -> float:
        return self.promise_s(ttl_s)

    def give_way(self) -> bool:
        """Shortens lifetimes, if it can, rather than have a lease broken."""
        return False

    def adapt(self, fill: float, is_quota_tight: bool) -> None:
        """Called every few seconds."""


class Lru(Fixed):
    """No leases: every block has expired at its last use."""

    name = "lru"
    gives_leases = False

    def __post_init__(self) -> None:
        self.unmarked_s = 0.0

    def promise_s(self, ttl_s: float | None) -> float:
        return 0.0


class Adaptive(Fixed):
    """Promises only what a request names. Other lifetimes follow the pressure on memory."""

    name = "adaptive"

    def promise_s(self, ttl_s: float | None) -> float:
        return ttl_s or 0.0

    def lifetime_s(self, ttl_s: float | None, waits_on_tool: bool) -> float:
        own = self.unmarked_s if ttl_s is None else ttl_s
        return own + TOOL_WAIT_SHARE * self.unmarked_s if own and waits_on_tool else own

    def give_way(self) -> bool:
        before, self.unmarked_s = self.unmarked_s, max(0.8 * self.unmarked_s, SHORTEST_SHARE * self.default_s)
        return self.unmarked_s < before

    def adapt(self, fill: float, is_quota_tight: bool) -> None:
        if fill > TIGHT_FILL:
            self.give_way()
        elif fill < AMPLE_FILL:
            self.unmarked_s *= 1.05
        # Lengthened leases would use up a tenant's quota on its oldest conversations.
        self.unmarked_s = min(self.unmarked_s, self.default_s * (1 if is_quota_tight else LONGEST_SHARE))


POLICIES = {policy.name: policy for policy in (Adaptive, Fixed, Lru)}
