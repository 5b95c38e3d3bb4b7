"""The stats in Prometheus's format. They are read when scraped, so requests pay nothing for them."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..ledger import Account, Totals
from .schema import Overview

CONTENT_TYPE = b"content-type: text/plain; version=0.0.4\r\n"


class _Metrics(Collector):
    def __init__(self, overview: Overview, accounts: Mapping[str, Account]) -> None:
        self._overview = overview
        self._accounts = accounts

    def collect(self) -> Iterator[Metric]:
        for name in Totals.__struct_fields__:
            counter = CounterMetricFamily(f"kvlane_{name}", name.replace("_", " "), labels=["tenant"])
            for tenant, account in self._accounts.items():
                counter.add_metric([tenant], getattr(account.totals, name))
            yield counter
        for name in ("up", "running_requests", "context_tokens"):
            gauge = GaugeMetricFamily(f"kvlane_worker_{name}", name.replace("_", " "), labels=["worker"])
            for worker in self._overview.workers:
                gauge.add_metric([worker.name], getattr(worker, name))
            yield gauge
        yield GaugeMetricFamily("kvlane_waiting_requests", "requests waiting for room", self._overview.waiting_requests)


def exposition(overview: Overview, accounts: Mapping[str, Account]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Metrics(overview, accounts))
    return generate_latest(registry)
