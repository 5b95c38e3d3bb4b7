"""The rules that choose a worker. Each is a function of the request's `Need`, and changes nothing."""

from collections.abc import Callable, Iterator
from itertools import filterfalse, islice

from msgspec import Struct

from .costs import Cost, Need, cost_of, least_possible_s
from .fleet import Worker

RING_CHOICES = 4
MAX_RING_STEPS = 64
# What another worker must save before a request leaves its usual one. Estimates are rough, and a conversation that
# stays at home is found again by any router.
MARGIN_S = 0.1
MARGIN_SHARE = 0.25


class Choice(Struct):
    worker: Worker
    reason: str
    costs: dict[Worker, Cost]  # of each worker that was weighed


Policy = Callable[[Need], Choice]


def by_cost(need: Need) -> Choice:
    """Keeps a request on its usual worker unless another is clearly cheaper."""
    holder = _holder(need)
    usual, reason = _usual(need, holder)
    stay = cost_of(need, usual)
    margin = MARGIN_S + MARGIN_SHARE * stay.total_s if stay.fits else 0
    costs = {usual: stay}
    if stay.total_s - least_possible_s(need, usual) <= margin:
        return Choice(usual, reason, costs)

    others = list(islice(_within_bound(need), RING_CHOICES))
    if all(map(need.wait_for_room_s, others)):  # then a worker over the load bound may beat waiting
        others += islice(filterfalse(need.wait_for_room_s, _walk(need)), 1)
    if holder and need.is_within_bound(holder):
        others.append(holder)
    costs |= {worker: cost_of(need, worker) for worker in others if worker is not usual}
    cheapest = min(costs, key=lambda worker: costs[worker].total_s)
    if stay.total_s - costs[cheapest].total_s <= margin:
        return Choice(usual, reason, costs)
    return Choice(cheapest, "prefix" if costs[cheapest].gpu_tokens > stay.gpu_tokens else "load", costs)


def _holder(need: Need) -> Worker | None:
    """The worker that last served the longest known prefix, if it can take this request."""
    last = need.lineage.last
    if last and last.worker.is_up and last.worker not in need.avoid and need.group in last.worker.groups:
        return last.worker
    return None


def _usual(need: Need, holder: Worker | None) -> tuple[Worker, str]:
    lineage, prompt = need.lineage, need.prompt
    if holder and not lineage.is_hot and (lineage.parent or lineage.known_size > prompt.opening_size):
        # One turn follows another, so a conversation alone on its prefix cannot pile up, and needs no bound.
        is_alone = (lineage.parent.end if lineage.parent else prompt.links[lineage.depth]) not in holder.cache.running
        if is_alone or need.is_within_bound(holder):
            return holder, "conversation"
    is_being_prefilled = lineage.leader and lineage.leader.ends_at > need.now + MARGIN_S
    if holder and is_being_prefilled and need.is_mostly_known and need.is_within_bound(holder):
        return holder, "prefix"
    home = need.group.home(need.home_key, need.avoid)
    if need.is_within_bound(home):
        return home, "home"
    return next(_within_bound(need), None) or _lightest(need), "load-bound"


def _within_bound(need: Need) -> Iterator[Worker]:
    return filter(need.is_within_bound, _walk(need))


def _walk(need: Need) -> Iterator[Worker]:
    return islice(need.group.walk(need.home_key, need.avoid), MAX_RING_STEPS)


def by_hash(need: Need) -> Choice:
    return _only(need.group.home(need.home_key, need.avoid), "home", need)


def by_load(need: Need) -> Choice:
    return _only(_lightest(need), "least-loaded", need)


def in_turn(need: Need) -> Choice:
    workers = _in_turn(need)
    return _only(next(filterfalse(need.wait_for_room_s, workers), workers[0]), "round-robin", need)


def _in_turn(need: Need) -> list[Worker]:
    workers = need.group.up
    if need.avoid or need.claims.by_any:
        workers = [worker for worker in workers if worker not in need.avoid]
        workers = [worker for worker in workers if worker not in need.claims.by_any] or workers
    start = need.group.placed % len(workers)
    return workers[start:] + workers[:start]


def _lightest(need: Need) -> Worker:
    return min(_in_turn(need), key=lambda worker: worker.context_tokens / worker.weight)


def _only(worker: Worker, reason: str, need: Need) -> Choice:
    return Choice(worker, reason, {worker: cost_of(need, worker)})


POLICIES: dict[str, Policy] = {
    "cost": by_cost,
    "consistent-hash": by_hash,
    "least-loaded": by_load,
    "round-robin": in_turn,
}
