"""The stats in Prometheus's format. They are read when scraped, so requests pay nothing for them.

The text is written here, because prometheus_client would hold up the event loop when there are many tenants.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, get_args

from ...proto.figures import Cause, NodeFigures
from ..ledger import FIRST_TOKEN_BOUNDS_MS, Account, Totals
from ..settings import Prices
from .figures import cost_of
from .schema import WorkerReport

CONTENT_TYPE = b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n"
ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
BUCKET_STRIDE = 3  # leaves the powers of two


def of_tenants(accounts: Mapping[str, Account], prices: Prices) -> Iterator[str]:
    """One family at a time."""
    tenants = {_labels(tenant=name): account for name, account in accounts.items()}
    totals = {labels: account.totals for labels, account in tenants.items()}
    counted = (f"{name}_total" for name in Totals.__struct_fields__ if name != "first_token_seconds")
    yield from _fields("", totals, *counted)
    costs = {labels: cost_of(own, prices) for labels, own in totals.items()}
    yield from _fields("cost_", costs, "with_caching_total", "without_caching_total")
    for name in ("misses", "missed_tokens"):
        yield _split(f"{name}_total", "cause", {labels: getattr(account, name) for labels, account in tenants.items()})
    yield _first_tokens(tenants)


def of_fleet(waiting: int, workers: list[WorkerReport], nodes: list[NodeFigures]) -> Iterator[str]:
    yield _family("waiting_requests", [("", waiting)])
    reports = {_labels(worker=worker.name): worker for worker in workers}
    yield from _fields("worker_", reports, "up", "running_requests", "context_tokens", "prompt_tokens_total")

    stores = {_labels(store=node.address): node for node in nodes}
    yield _family("store_problems", ((labels, len(node.problems)) for labels, node in stores.items()))
    tiers = {
        _labels(store=node.address, tier=name): tier
        for node in nodes
        for name, tier in {"dram": node.dram, "disk": node.disk}.items()
        if tier
    }
    yield from _fields("store_", tiers, "capacity_bytes", "used_bytes", "saved_blocks_total", "loaded_blocks_total")
    never = dict.fromkeys(get_args(Cause), 0)  # rate() cannot see the step with which a series begins
    yield _split("store_evicted_blocks_total", "cause", {at: never | tier.evictions for at, tier in tiers.items()})

    routes = {_labels(store=n.address, route=route): moved for n in nodes for route, moved in n.transfers.items()}
    yield from _fields("store_", routes, "transfers_total")
    yield from _fields("store_transfer_", routes, "failures_total", "bytes_total", "seconds_total")
    leases = {labels: node.leases for labels, node in stores.items()}
    yield from _fields("store_", leases, "leased_bytes")
    yield from _fields("store_leases_", leases, "live", "broken_total", "broken_bytes_total", "cut_total")
    yield _family("store_lease_lifetime_seconds", ((labels, own.lifetime_s) for labels, own in leases.items()))


def _first_tokens(tenants: Mapping[str, Account]) -> str:
    name = "kvlane_first_token_seconds"
    bounds = [*(f"{bound / 1000:g}" for bound in FIRST_TOKEN_BOUNDS_MS[::BUCKET_STRIDE]), "+Inf"]
    lines = [_heading(name, "histogram")]
    for labels, account in tenants.items():
        *running, count = accumulate(account.first_tokens)
        buckets = zip(bounds, [*running[::BUCKET_STRIDE], count], strict=True)
        lines += [f'{name}_bucket{{{labels},le="{bound}"}} {seen}\n' for bound, seen in buckets]
        lines.append(f"{name}_sum{{{labels}}} {account.totals.first_token_seconds}\n{name}_count{{{labels}}} {count}\n")
    return "".join(lines)


def _fields(prefix: str, records: Mapping[str, Any], *names: str) -> Iterator[str]:
    """A family for each field of the records, which are listed by their labels."""
    for name in names:
        field = name.removesuffix("_total")
        yield _family(prefix + name, [(labels, getattr(record, field)) for labels, record in records.items()])


def _split(name: str, label: str, counts: Mapping[str, Mapping[Any, int]]) -> str:
    samples = ((f'{labels},{label}="{key}"', count) for labels, own in counts.items() for key, count in own.items())
    return _family(name, samples)


def _family(name: str, samples: Iterable[tuple[str, float]]) -> str:
    name = f"kvlane_{name}"
    lines = (f"{name}{labels and '{' + labels + '}'} {float(value)}\n" for labels, value in samples)
    return _heading(name, "counter" if name.endswith("_total") else "gauge") + "".join(lines)


def _heading(name: str, kind: str) -> str:
    words = name.removeprefix("kvlane_").removesuffix("_total").replace("_", " ")
    return f"# HELP {name} {words}\n# TYPE {name} {kind}\n"


def _labels(**values: str) -> str:
    return ",".join(f'{name}="{value.translate(ESCAPES)}"' for name, value in values.items())
