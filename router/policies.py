"""The rules that choose a worker. Each is a function of the request's `Need`, and changes nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from .costs import Cost, Need, cost_of
from .fleet import Worker

RING_CHOICES = 4
MAX_RING_STEPS = 64
# What another worker must save before a request leaves its usual one. Estimates are rough, and a conversation that
# stays at home is found again by any router.
MARGIN_S = 0.1
MARGIN_SHARE = 0.25


@dataclass(slots=True)
class Choice:
    worker: Worker
    reason: str
    costs: dict[Worker, Cost]  # of each candidate


Policy = Callable[[Need], Choice]


def by_cost(need: Need) -> Choice:
    """Keeps a request with its conversation, or else at its home on the ring, unless another is clearly cheaper."""
    walk = need.group.walk(need.home_key, need.avoid)
    first_choices = list(islice(walk, RING_CHOICES))
    candidates = list(filter(need.is_within_bound, first_choices))
    if not candidates or all(map(need.overflow_tokens, candidates)):
        roomy = (w for w in islice(walk, MAX_RING_STEPS) if need.is_within_bound(w) and not need.overflow_tokens(w))
        candidates += islice(roomy, 1)
    usual, reason = candidates[0] if candidates else _lightest(need), "home"
    if usual is not first_choices[0]:
        reason = "load-bound"

    lineage = need.lineage
    if (last := lineage.last) and (holder := last.worker).is_up and holder not in need.avoid:
        is_own = not lineage.is_hot and (lineage.parent or lineage.known_size > need.prompt.opening_size)
        # One turn follows another, so a conversation alone on its prefix cannot pile up, and needs no bound.
        is_alone = (last.end if lineage.parent else need.prompt.links[lineage.depth]) not in holder.cache.running
        if need.group in holder.groups and ((is_own and is_alone) or need.is_within_bound(holder)):
            candidates.append(holder)
            if is_own:
                usual, reason = holder, "conversation"

    costs = {worker: cost_of(need, worker) for worker in dict.fromkeys((usual, *candidates))}
    cheapest = min(costs, key=lambda worker: costs[worker].total_s)
    stay, move = costs[usual], costs[cheapest]
    if stay.total_s - move.total_s <= (MARGIN_S + MARGIN_SHARE * stay.total_s if stay.fits else 0):
        return Choice(usual, reason, costs)
    return Choice(cheapest, "prefix" if move.gpu_tokens > stay.gpu_tokens else "load", costs)


def by_hash(need: Need) -> Choice:
    return _only(next(need.group.walk(need.home_key, need.avoid)), "home", need)


def by_load(need: Need) -> Choice:
    return _only(_lightest(need), "least-loaded", need)


def in_turn(need: Need) -> Choice:
    return _only(_in_turn(need)[0], "round-robin", need)


def _in_turn(need: Need) -> list[Worker]:
    workers = need.group.up
    if need.avoid:
        workers = [worker for worker in workers if worker not in need.avoid]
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
