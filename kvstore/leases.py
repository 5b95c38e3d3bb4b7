"""Whose each block is, and until when it should be kept, whichever tier holds it. No I/O.

Every block is under exactly one lease, and a lease covers consecutive blocks. Each use of a prompt makes a new lease,
which takes the prompt's blocks over from older ones, except a prefix that has been promised for longer. So a renewal,
an expiry and a tenant's account each deal with a few leases, not with thousands of blocks. And what a conversation's
next turn leaves on its previous lease is exactly the branch that it has abandoned.

A lease outlives its end: its blocks are then merely first in line for eviction.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count

from msgspec import Struct, structs

from ..proto.figures import Cause, LeaseFigures
from ..proto.leases import Terms
from .ranking import Ranking
from .retention import Adaptive, Fixed
from .tier import leading

LONG_SHARE = 0.5  # of the store, for promises past the default TTL. More could starve ordinary traffic for a day.
ADAPT_INTERVAL_S = 10
ANY_TENANT = "*"


class Lease(Struct, eq=False, gc=False):
    number: int
    terms: Terms
    parent: bytes | None  # the block before its first
    keys: list[bytes]
    block_bytes: int
    born: float  # when the prompt's first block was computed. That is the oldest, and the others go with it.
    since: float
    promised: float
    until: float
    ended_as: Cause | None = None  # if early
    is_live: bool = False
    waits_on_tool: bool = False
    is_broken: bool = False

    @property
    def bytes(self) -> int:
        return len(self.keys) * self.block_bytes


class Leases:
    def __init__(
        self, policy: Fixed, capacity: int, quotas: Mapping[str, int], on_change: Callable[[Lease], None]
    ) -> None:
        self.policy = policy
        self.of: dict[bytes, Lease] = {}
        self.by_age = Ranking[float, Lease]()  # all that have blocks
        self.live = Ranking[float, Lease]()
        self._capacity = capacity
        self._quotas = quotas
        self._on_change = on_change
        self._by_ticket: dict[str, set[Lease]] = {}  # the live ones
        self._leased = Counter[str]()
        self._long_bytes = 0
        self._numbers = count()
        self._adapted_at = 0.0
        self._broken = self._broken_bytes = self._cut = 0

    def restore(self, leases: Sequence[Lease], now: float) -> None:
        self._numbers = count(max((lease.number for lease in leases), default=0) + 1)
        for lease in leases:
            self._enter(lease, now)

    def path(self, key: bytes | None) -> list[tuple[Lease, list[bytes]]]:
        """The leases from a prompt's start to `key`, each with those of its blocks that lie on the way."""
        spans = []
        while key:
            lease = self.of[key]
            spans.append((lease, lease.keys[: len(lease.keys) if key == lease.keys[-1] else lease.keys.index(key) + 1]))
            key = lease.parent
        return spans[::-1]

    def chain_to(self, key: bytes | None) -> list[bytes]:
        chain = []
        for _, keys in self.path(key):
            chain += keys
        return chain

    def grant(
        self, parent: bytes | None, keys: Sequence[bytes], block_bytes: int, terms: Terms, born: float, now: float
    ) -> None:
        """Leases the whole prompt that ends with `keys`. `born` counts only if none of it was known."""
        if not terms.prefixes:
            return self._grant(parent, keys, block_bytes, terms, born, now)
        chain, granted = self.chain_to(parent) + list(keys), 0
        for blocks, ttl_s in [*sorted(terms.prefixes), (len(chain), terms.ttl_s)]:
            if granted < min(blocks, len(chain)):
                granted = min(blocks, len(chain))
                self._grant(None, chain[:granted], block_bytes, structs.replace(terms, ttl_s=ttl_s), born, now)
        return None

    def _grant(
        self, parent: bytes | None, keys: Sequence[bytes], block_bytes: int, terms: Terms, born: float, now: float
    ) -> None:
        known = leading(self.of, keys)
        tip, new = keys[known - 1] if known else parent, keys[known:]
        if tip:
            born, block_bytes = self.of[tip].born, self.of[tip].block_bytes
        asked, terms = terms, self._within_long_share(terms, tip, len(new) * block_bytes)

        def make(terms: Terms, tip: bytes | None, new: Sequence[bytes]) -> None:
            promised = now + self.policy.promise_s(terms.ttl_s)
            until = now + self.policy.lifetime_s(terms.ttl_s, False)
            lease = Lease(next(self._numbers), terms, tip, list(new), block_bytes, born, now, promised, until)
            self._take_over(lease, now)

        allowed = self._blocks_within_quota(terms.tenant, tip, len(new), block_bytes)
        if allowed is None:
            make(terms, tip, new)
        else:
            chain = self.chain_to(tip)
            within = new[: max(0, allowed - len(chain))]
            if allowed:
                make(terms, chain[:allowed][-1] if chain else None, within)
            make(_with_ttl(terms, 0), within[-1] if within else tip, new[len(within) :])
        self._cut += allowed is not None or terms is not asked

    def may_lease_more(self, terms: Terms, block_bytes: int) -> bool:
        has_room = self._leased[terms.tenant] + block_bytes <= self._quota(terms.tenant)
        return has_room and self.policy.lifetime_s(terms.ttl_s, False) > 0

    def note_fork(self, left: Lease, shared_blocks: int, terms: Terms, now: float) -> None:
        """A prompt has parted from `left`. If it shares little, it is a side request, and the branch will go on."""
        old = left.terms
        is_same_agent = terms.session and (old.session, old.agent) == (terms.session, terms.agent)
        is_left = is_same_agent and old.ticket != terms.ticket and 0 < len(left.keys) < shared_blocks
        if is_left and isinstance(self.policy, Adaptive) and not left.ended_as:
            left.ended_as = "abandoned"
            self._set_end(left, min(left.until, max(left.promised, now)), now)

    def note_tool_call(self, ticket: str, now: float) -> None:
        for lease in list(self._by_ticket.get(ticket, ())):
            if not lease.ended_as:
                lease.waits_on_tool = True
                self._set_end(lease, max(lease.until, self._end_by_policy(lease)), now)

    def end(self, lease: Lease, cause: Cause, now: float) -> None:
        lease.ended_as, lease.promised = cause, min(lease.promised, now)
        self._set_end(lease, min(lease.until, now), now)

    def forget(self, key: bytes, is_broken: bool) -> None:
        """The block, a leaf, has left its last tier."""
        lease = self.of.pop(key)
        if is_broken:
            self._broken += not lease.is_broken
            self._broken_bytes += lease.block_bytes
            lease.is_broken = True
        lease.keys.pop()
        self._shrunk(lease, lease.block_bytes)

    def give_way(self, now: float) -> bool:
        if has_given := self.policy.give_way():
            self._shorten(now)
        return has_given

    def advance(self, now: float) -> None:
        while (first := self.live.first()) and first[0] <= now:
            self._set_end(first[1], first[0], now)
        if now - self._adapted_at >= ADAPT_INTERVAL_S:
            self._adapted_at, before = now, self.policy.unmarked_s
            is_quota_tight = any(2 * size > self._quota(tenant) for tenant, size in self._leased.items())
            self.policy.adapt(self._leased.total() / self._capacity, is_quota_tight)
            if self.policy.unmarked_s < before:
                self._shorten(now)

    def wanted(self) -> Iterator[Lease]:
        return filter(self.is_wanted, self.by_age)

    def is_wanted(self, lease: Lease) -> bool:
        """Whether its blocks are worth copying to a disk or a successor."""
        return lease.is_live or not (self.policy.gives_leases or lease.ended_as)

    def report(self) -> LeaseFigures:
        leased = self._leased
        return LeaseFigures(
            self.policy.name,
            round(self.policy.unmarked_s, 1),
            len(self.live),
            leased.total(),
            dict(leased),
            self._broken,
            self._broken_bytes,
            self._cut,
        )

    def _take_over(self, lease: Lease, now: float) -> None:
        # A promise that is taken over comes to cover all of the new lease, so a long one is left where it is.
        most = min(lease.until, max(lease.promised, now + self.policy.default_s))
        for old, keys in reversed(self.path(lease.parent)):
            if old.is_live and (old.promised > most or lease.until <= now):
                break
            lease.keys[:0] = keys
            lease.parent, old.parent = old.parent, keys[-1]
            lease.promised = max(lease.promised, old.promised)
            del old.keys[: len(keys)]
            self._shrunk(old, len(keys) * old.block_bytes)
            self._on_change(old)
        if lease.keys:
            self._enter(lease, now)

    def _enter(self, lease: Lease, now: float) -> None:
        self.of.update(dict.fromkeys(lease.keys, lease))
        self.by_age.put(lease, lease.born)
        self._set_end(lease, lease.until, now)

    def _shrunk(self, lease: Lease, by_bytes: int) -> None:
        if lease.is_live:
            self._charge(lease, -by_bytes)
        if not lease.keys:
            self.by_age.discard(lease)
            self._set_live(lease, False)

    def _set_end(self, lease: Lease, until: float, now: float) -> None:
        lease.until = until
        self._set_live(lease, until > now)
        self._on_change(lease)

    def _set_live(self, lease: Lease, is_live: bool) -> None:
        ticket = lease.terms.ticket
        if is_live:
            self.live.put(lease, lease.until)
            self._by_ticket.setdefault(ticket, set()).add(lease)
        elif lease.is_live:
            self.live.discard(lease)
            self._by_ticket[ticket].remove(lease)
            if not self._by_ticket[ticket]:
                del self._by_ticket[ticket]
        if is_live != lease.is_live:
            lease.is_live = is_live
            self._charge(lease, lease.bytes if is_live else -lease.bytes)

    def _charge(self, lease: Lease, size: int) -> None:
        self._leased[lease.terms.tenant] += size
        if not self._leased[lease.terms.tenant]:
            del self._leased[lease.terms.tenant]
        self._long_bytes += size * self._is_long(lease.terms)

    def _shorten(self, now: float) -> None:
        for lease in list(self.live):
            if (until := self._end_by_policy(lease)) < lease.until:
                self._set_end(lease, until, now)

    def _end_by_policy(self, lease: Lease) -> float:
        return max(lease.promised, lease.since + self.policy.lifetime_s(lease.terms.ttl_s, lease.waits_on_tool))

    def _is_long(self, terms: Terms) -> bool:
        return (terms.ttl_s or 0) > self.policy.default_s

    def _within_long_share(self, terms: Terms, tip: bytes | None, new_bytes: int) -> Terms:
        if not self._is_long(terms):
            return terms
        others = (len(keys) * old.block_bytes for old, keys in self.path(tip) if not self._counts_as_long(old))
        fits = self._long_bytes + new_bytes + sum(others) <= LONG_SHARE * self._capacity
        return terms if fits else _with_ttl(terms, self.policy.default_s)

    def _counts_as_long(self, lease: Lease) -> bool:
        return lease.is_live and self._is_long(lease.terms)

    def _quota(self, tenant: str) -> float:
        return self._quotas.get(tenant, self._quotas.get(ANY_TENANT, float("inf")))

    def _blocks_within_quota(self, tenant: str, tip: bytes | None, new: int, block_bytes: int) -> int | None:
        """How many of the prompt's leading blocks may be leased; None for all. Renewing a live lease is free."""
        if not self._quotas:
            return None
        room, covered = max(0, self._quota(tenant) - self._leased[tenant]), 0
        spans = [(len(keys), old.is_live and old.terms.tenant == tenant) for old, keys in self.path(tip)]
        for blocks, is_paid in [*spans, (new, False)]:
            if not is_paid:
                if blocks * block_bytes > room:
                    return covered + int(room // block_bytes)
                room -= blocks * block_bytes
            covered += blocks
        return None


def _with_ttl(terms: Terms, ttl_s: float) -> Terms:
    return structs.replace(terms, ttl_s=ttl_s)
