"""What /stats, /metrics and /explain say."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from msgspec import structs
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..proto.figures import Cause, NodeFigures, TierFigures
from .costs import Need, cost_of
from .ledger import Totals
from .membership import Member
from .policies import RING_CHOICES, Choice


def worker_report(member: Member) -> dict[str, Any]:
    worker = member.worker
    return {
        "name": worker.name,
        "url": member.upstream.url,
        "up": worker.is_up,
        "problem": member.problem,
        "models": list(worker.profile.models),
        "kv_tokens": worker.profile.kv_tokens,
        "requests": worker.requests_ever,
        "running_requests": worker.requests,
        "context_tokens": worker.context_tokens,
    }


def sum_of(totals: Mapping[str, Totals]) -> Totals:
    return Totals(*map(sum, zip(*map(structs.astuple, totals.values()), strict=True)))


def pool_of(nodes: list[NodeFigures]) -> TierFigures | None:
    """The DRAM of all nodes together."""
    counts = [structs.astuple(node.dram)[:-1] for node in nodes]
    evictions = sum((Counter(node.dram.evictions) for node in nodes), Counter[Cause]())
    return TierFigures(*map(sum, zip(*counts, strict=True)), evictions=dict(evictions)) if nodes else None


def explanation(need: Need, choice: Choice) -> dict[str, Any]:
    ring = list(islice(need.group.walk(need.home_key, ()), RING_CHOICES))
    costs = choice.costs | {worker: cost_of(need, worker) for worker in ring}
    return {
        "worker": choice.worker.name,
        "reason": choice.reason,
        "home": ring[0].name,
        "prompt_tokens": need.tokens,
        "output_tokens": need.output_tokens,
        "continues_conversation": need.lineage.parent is not None,
        "hot_prefix": need.lineage.is_hot,
        "candidates": [{"worker": worker.name} | structs.asdict(cost) for worker, cost in costs.items()],
    }


class _Metrics(Collector):
    """Read from /stats when scraped, so requests pay nothing for them."""

    def __init__(self, stats: dict[str, Any]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        for name in Totals.__struct_fields__:
            counter = CounterMetricFamily(f"kvlane_{name}", name.replace("_", " "), labels=["tenant"])
            for tenant, totals in self._stats["tenants"].items():
                counter.add_metric([tenant], getattr(totals, name))
            yield counter
        for name in ("up", "running_requests", "context_tokens"):
            gauge = GaugeMetricFamily(f"kvlane_worker_{name}", name.replace("_", " "), labels=["worker"])
            for worker in self._stats["workers"]:
                gauge.add_metric([worker["name"]], worker[name])
            yield gauge
        yield GaugeMetricFamily("kvlane_waiting_requests", "requests waiting for room", self._stats["waiting_requests"])


def metrics(stats: dict[str, Any]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Metrics(stats))
    return generate_latest(registry)
