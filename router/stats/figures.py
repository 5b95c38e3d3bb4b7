"""From counts to rates, percentiles and costs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from msgspec import structs

from ...proto.figures import Cause, NodeFigures, TierFigures
from ..causes import MEANINGS
from ..ledger import FIRST_TOKEN_BOUNDS_MS, Account, Miss, Totals
from ..settings import Prices
from .schema import CauseSummary, Cost, Health, Percentiles, Summary, Tiers, Tokens

GOOD_HIT_RATE = 0.8
ALERT_HIT_RATE = 0.5
FLAGS_SHOWN = 5


def cost_of(totals: Totals, prices: Prices) -> Cost:
    prompt, read, written = totals.prompt_tokens, totals.cached_tokens, totals.written_tokens
    long, each = totals.written_long_tokens, prices.per_million / 1e6
    cached = read * prices.read + (written - long) * prices.write + long * prices.long_write
    return Cost(round((prompt - read - written + cached) * each, 6), round(prompt * each, 6))


def tokens_of(totals: Totals, prices: Prices) -> dict[str, Any]:
    """The fields of Tokens."""
    prompt, read, written = totals.prompt_tokens, totals.cached_tokens, totals.written_tokens
    counts = totals.requests, prompt, read, written, totals.written_long_tokens, prompt - read - written
    rates = _share(read, prompt), _share(read, read + written)
    return structs.asdict(Tokens(*counts, *rates, cost_of(totals, prices)))


def tiers_of(totals: Totals) -> Tiers:
    cached = (totals.gpu_tokens, totals.dram_tokens, totals.disk_tokens, totals.peer_tokens)
    return Tiers(*(_share(tokens, sum(cached) + totals.computed_tokens) or 0.0 for tokens in cached))


def summary_of(account: Account, window_s: float, misses: Iterable[Miss], prices: Prices) -> Summary:
    totals, flags = account.totals, defaultdict[str, list[str]](list)
    for miss in misses:
        flags[miss.cause] += miss.flags
    causes = [
        CauseSummary(cause, account.misses[cause], tokens, MEANINGS[cause].fix, _commonest(flags[cause]))
        for cause, tokens in account.missed_tokens.items()
        if tokens
    ]
    tokens = tokens_of(totals, prices)
    return Summary(
        **tokens,
        window_s=window_s,
        health=_health(tokens["hit_rate"] if totals.predictions else None),
        failed_requests=totals.failed_requests,
        output_tokens=totals.output_tokens,
        hit_rate_by_tier=tiers_of(totals),
        first_token_ms=_percentiles(account.first_tokens),
        gpu_seconds_saved=round(totals.gpu_seconds_saved, 2),
        misses=sorted(causes, key=lambda cause: -cause.tokens),
    )


def skew_of(tokens_by_worker: Mapping[str, float]) -> float | None:
    loads = tokens_by_worker.values()
    return _share(max(loads, default=0) * len(loads), sum(loads))


def pool_of(nodes: list[NodeFigures]) -> TierFigures | None:
    """The DRAM of all nodes together."""
    counts = [structs.astuple(node.dram)[:-1] for node in nodes]
    evictions = sum((Counter(node.dram.evictions) for node in nodes), Counter[Cause]())
    return TierFigures(*map(sum, zip(*counts, strict=True)), evictions=dict(evictions)) if nodes else None


def _share(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None


def _commonest(flags: list[str]) -> list[str]:
    return [flag for flag, _ in Counter(flags).most_common(FLAGS_SHOWN)] if flags else []


def _health(hit_rate: float | None) -> Health:
    if hit_rate is None:
        return "idle"
    return "good" if hit_rate > GOOD_HIT_RATE else "alert" if hit_rate < ALERT_HIT_RATE else "fair"


def _percentiles(counts: list[int]) -> Percentiles | None:
    running, bounds = list(accumulate(counts)), [0.0, *FIRST_TOKEN_BOUNDS_MS, FIRST_TOKEN_BOUNDS_MS[-1]]

    def at(share: float) -> float:
        rank = share * running[-1]
        index = next(index for index, seen in enumerate(running) if seen >= rank)
        return round(
            bounds[index + 1] - (bounds[index + 1] - bounds[index]) * (running[index] - rank) / counts[index], 1
        )

    return Percentiles(at(0.5), at(0.9), at(0.99)) if running[-1] else None
