"""Counts what requests used. It holds ids and numbers, never a prompt's text."""

from collections import OrderedDict, defaultdict
from itertools import islice

from msgspec import Struct

from ..proto.receipts import Receipt
from .placement import Placement
from .usage import Usage

KEPT_ENTRIES = 10_000
CLIENT_GONE = 499
ACCURATE_SHARE = 0.1  # of the prompt's length


class Entry(Struct, gc=False):
    """One request. The split by tier comes from the connector's receipt, so stock workers have none."""

    id: str
    tenant: str
    api: str
    status: int | None = None
    worker: str | None = None
    reason: str | None = None
    attempts: int = 0
    first_token_ms: float | None = None
    prompt_tokens: int | None = None
    predicted_cached_tokens: int | None = None
    cached_tokens: int | None = None
    gpu_tokens: int | None = None
    dram_tokens: int | None = None
    disk_tokens: int | None = None
    peer_tokens: int | None = None
    computed_tokens: int | None = None


class Totals(Struct):
    requests: int = 0
    failed_requests: int = 0
    retries: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    gpu_tokens: int = 0
    dram_tokens: int = 0
    disk_tokens: int = 0
    peer_tokens: int = 0
    computed_tokens: int = 0
    predictions: int = 0
    accurate_predictions: int = 0
    prediction_error_tokens: int = 0


class Ledger:
    def __init__(self) -> None:
        self.by_tenant = defaultdict[str, Totals](Totals)
        self._entries: OrderedDict[str, Entry] = OrderedDict()

    def open(self, request_id: str, tenant: str, api: str) -> Entry:
        entry = self._entries[request_id] = Entry(request_id, tenant, api)
        if len(self._entries) > KEPT_ENTRIES:
            self._entries.popitem(last=False)
        return entry

    def place(self, entry: Entry, placement: Placement) -> None:
        entry.worker, entry.reason = placement.worker.name, placement.reason
        entry.predicted_cached_tokens = placement.predicted_cached_tokens
        entry.attempts += 1
        placement.worker.requests_ever += 1

    def settle(self, entry: Entry, placement: Placement, usage: Usage | None, arrived: float) -> None:
        if placement.first_token_at is not None:
            entry.first_token_ms = round((placement.first_token_at - arrived) * 1000, 1)
        if usage is None:
            return
        totals = self.by_tenant[entry.tenant]
        entry.prompt_tokens, entry.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        totals.prompt_tokens += usage.prompt_tokens
        totals.output_tokens += usage.output_tokens
        if usage.cached_tokens is not None:
            error = abs(usage.cached_tokens - placement.predicted_cached_tokens)
            totals.cached_tokens += usage.cached_tokens
            totals.predictions += 1
            totals.accurate_predictions += error <= ACCURATE_SHARE * usage.prompt_tokens
            totals.prediction_error_tokens += error

    def close(self, entry: Entry, status: int) -> None:
        entry.status = status or CLIENT_GONE
        totals = self.by_tenant[entry.tenant]
        totals.requests += 1
        totals.failed_requests += status >= 400
        totals.retries += max(0, entry.attempts - 1)

    def add_receipt(self, receipt: Receipt) -> None:
        if entry := self._entries.get(receipt.ticket):
            entry.gpu_tokens, entry.dram_tokens, entry.computed_tokens = receipt.gpu, receipt.dram, receipt.computed
            entry.disk_tokens, entry.peer_tokens = receipt.disk, receipt.peer
            totals = self.by_tenant[entry.tenant]
            totals.gpu_tokens += receipt.gpu
            totals.dram_tokens += receipt.dram
            totals.disk_tokens += receipt.disk
            totals.peer_tokens += receipt.peer
            totals.computed_tokens += receipt.computed

    def recent(self, tenant: str | None, count: int) -> list[Entry]:
        """Newest first; of all tenants if `tenant` is None."""
        entries = (entry for entry in reversed(self._entries.values()) if tenant in (None, entry.tenant))
        return list(islice(entries, count))
