"""Draining: one store offers its live chains, and its successors fetch them and take over their leases."""

import asyncio
from collections.abc import Sequence
from time import time

import msgspec
from msgspec import structs
from xxhash import xxh3_64_intdigest

from ..proto import node_pb2 as messages
from ..proto.leases import MAX_TTL_S, Terms
from ..proto.node_client import NodeError
from ..proto.store import Run
from .cache import Cache
from .intake import Intake
from .leases import Lease
from .peers import Peers

OFFERS_AT_ONCE = 4
OFFER_TIMEOUT_S = 120
SUCCESSORS_TRIED = 3


class Migration:
    def __init__(self, cache: Cache, intake: Intake, peers: Peers) -> None:
        self._cache = cache
        self._intake = intake
        self._peers = peers
        self._accepting = asyncio.Lock()

    async def drain(self) -> messages.Drained:
        """Raises NodeError if nobody could take the blocks. This store keeps its own copies."""
        directory, leases = self._peers.directory, self._cache.leases
        await directory.beat()
        successors = [member.address for member in directory.others.values() if not member.is_draining]
        if not successors:
            raise NodeError(directory.problem or "there is no other store to drain to")
        directory.me = structs.replace(directory.me, is_draining=True)
        await directory.beat()

        self._cache.advance(time())
        wanted = sorted(
            filter(leases.is_wanted, leases.by_age), key=lambda lease: -lease.until
        )  # in case there is not room for all
        parents = {lease.parent for lease in wanted}
        tips = iter([lease.keys[-1] for lease in wanted if lease.keys[-1] not in parents])
        offers, failures = list[tuple[list[bytes], str | None]](), list[str]()

        async def offer_next_ones() -> None:
            for tip in tips:
                if tip in leases.of:
                    chain = leases.chain_to(tip)
                    offers.append((chain, await self._offer(tip, len(chain), successors, failures)))

        await asyncio.gather(*(offer_next_ones() for _ in range(OFFERS_AT_ONCE)))
        offered, moved = set[bytes](), set[bytes]()
        for chain, address in offers:  # counted only now, since a later offer may have evicted an earlier one
            offered.update(chain)
            if address and address in successors:
                moved.update(chain[: (await self._peers.at(address).locate(chain)).blocks])
        if failures and offered - moved:
            raise NodeError(f"{len(offered - moved):,} blocks were not handed over: {failures[0]}")
        return messages.Drained(moved_blocks=len(moved), left_blocks=len(offered - moved))

    async def accept(self, offering: messages.Offering) -> int:
        """Returns how many of the chain's leading blocks this store now holds."""
        async with self._accepting:  # in turn, or a prefix that offers share would be fetched for each
            return 0 if self._peers.directory.me.is_draining else await self._take(offering)

    async def _take(self, offering: messages.Offering) -> int:
        cache, source, keys = self._cache, self._peers.at(offering.source), list[bytes]()
        holding = await source.locate([key for span in offering.spans for key in span.keys])
        for span in offering.spans:
            keys, terms = [*keys, *span.keys][: holding.blocks], msgspec.msgpack.decode(span.terms, type=Terms)
            if cache.readable(keys) < len(keys):
                run = Run.of(keys, cache.in_dram(keys), terms)
                await self._intake.fill(run, holding.block_bytes, time() - holding.age_s, source, is_offer=True)
            if cache.readable(keys) < len(keys):
                break
            cache.use(keys, terms, time())
        return cache.readable(keys)

    async def _offer(self, tip: bytes, length: int, successors: list[str], failures: list[str]) -> str | None:
        """Returns the successor that took the most. Strikes one that fails off the list."""
        path, taken = self._cache.leases.path(tip), dict[str, int]()
        spans = [messages.Offering.Span(keys=keys, terms=_terms_left(lease)) for lease, keys in path]
        offering = messages.Offering(source=self._peers.directory.me.address, spans=spans)
        for address in _in_order(successors, path[-1][0].terms.session.encode() or tip)[:SUCCESSORS_TRIED]:
            try:
                taken[address] = (await self._peers.at(address).client.call("Offer", offering, OFFER_TIMEOUT_S)).blocks
            except NodeError as error:
                failures.append(str(error))
                successors[:] = [other for other in successors if other != address]
            if taken.get(address) == length:
                break
        return max(taken, key=taken.__getitem__, default=None)


def _terms_left(lease: Lease) -> bytes:
    """A promise keeps its end. A lifetime that was only the policy's starts afresh."""
    promised_s = min(lease.promised - time(), MAX_TTL_S)
    ttl_s = promised_s if promised_s > 0 else None if lease.is_live else 0.0
    return msgspec.msgpack.encode(structs.replace(lease.terms, ticket="", prefixes=(), ttl_s=ttl_s))


def _in_order(addresses: Sequence[str], conversation: bytes) -> list[str]:
    """Rendezvous hashing: a conversation's branches go to one successor, and conversations spread evenly."""
    return sorted(addresses, key=lambda address: xxh3_64_intdigest(address.encode() + conversation))
