"""The connector's half in vLLM's scheduler: decides what to load and save, and never waits on the store for long.

A request is looked up once, on a thread. What the pool holds beyond the GPU's own hit is loaded while the request
waits; if that fails, vLLM recomputes and does not load again. Every full block that the pool lacks is saved in the step
that completes it. The planner keeps a reference on each block being saved, so an abort or a preemption cannot hand
it to another request in mid-copy.
"""

import contextlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from ..kvstore.client import StoreClient, StoreUnavailable
from ..proto.keys import block_keys
from ..proto.receipts import TICKET_FIELD, Receipt
from .steps import FinishedSaves, Load, Save, StepOrders

# A healthy store answers within this, which spares the request a whole step's wait.
LOOKUP_PATIENCE_S = 0.003


@dataclass
class Progress:
    request: Request
    lookup: Future[int] | None
    pooled: int = 0  # leading blocks that the pool holds, or has been sent
    first_to_load: int = 0
    has_receipt: bool = False


@dataclass
class SaveInFlight:
    blocks: list[KVCacheBlock]
    ranks_left: int


class Planner:
    def __init__(self, client: StoreClient, cache: KVCacheManager, block_size: int) -> None:
        self.namespaces: list[bytes] = []  # one for each rank; none if this engine cannot use the pool
        self._client = client
        self._cache = cache
        self._block_size = block_size
        self._thread = ThreadPoolExecutor(1, "kvlane-lookup")
        self._requests: dict[str, Progress] = {}
        self._loads: list[Load] = []
        self._saves: dict[int, SaveInFlight] = {}
        self._step = 0

    @property
    def is_saving(self) -> bool:
        return bool(self._saves)

    def uses_pool(self, request: Request) -> bool:
        # vLLM hashes an adapter by its name and path, and media by a client's id if given, not by their contents.
        # A resumable request rewrites its own hashes.
        return bool(self.namespaces) and not (request.lora_request or request.mm_features or request.resumable)

    def tokens_to_load(self, request: Request, local_tokens: int) -> int | None:
        """None while the store has yet to answer."""
        progress = self._requests.get(request.request_id)
        if progress is None:
            progress = self._requests[request.request_id] = Progress(request, self._look_up(request))
        if progress.lookup:
            if not progress.lookup.done():
                return None
            progress.pooled, progress.lookup = progress.lookup.result(), None
        if request.has_failed_kv_load:
            progress.pooled = 0
        progress.first_to_load = local_tokens // self._block_size
        loadable = min(progress.pooled, (request.num_tokens - 1) // self._block_size)  # one token must be computed
        return max(0, loadable - progress.first_to_load) * self._block_size

    def load(self, request: Request, block_ids: list[int], tokens: int) -> None:
        first = self._requests[request.request_id].first_to_load
        span = slice(first, first + tokens // self._block_size)
        self._loads.append(Load(request.request_id, list(request.block_hashes[span]), block_ids[span]))

    def plan_step(self, scheduled_tokens: Mapping[str, int]) -> StepOrders:
        self._step += 1
        save = Save(self._step)
        receipts: list[Receipt] = []
        for request_id, tokens in scheduled_tokens.items():
            if progress := self._requests.get(request_id):
                self._add_completed_blocks(progress, tokens, save)
                if not progress.has_receipt:
                    progress.has_receipt = True
                    receipts += _receipts(progress.request)
        if receipts:
            self._thread.submit(self._deposit, receipts)
        if save.blocks:
            blocks = [self._cache.block_pool.blocks[block_id] for block_id in save.blocks]
            self._cache.block_pool.touch(blocks)
            self._saves[save.number] = SaveInFlight(blocks, len(self.namespaces))
        loads, self._loads = self._loads, []
        return StepOrders(loads, save if save.blocks else None)

    def saves_finished(self, finished: FinishedSaves) -> None:
        for number, ranks in finished.ranks_by_number.items():
            self._saves[number].ranks_left -= ranks
            if not self._saves[number].ranks_left:
                self._cache.block_pool.free_blocks(reversed(self._saves.pop(number).blocks))

    def forget(self, request: Request) -> None:
        self._requests.pop(request.request_id, None)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._client.close()

    def _look_up(self, request: Request) -> Future[int] | None:
        if not (self.uses_pool(request) and request.block_hashes):
            return None
        lookup = self._thread.submit(self._match, list(request.block_hashes))
        wait([lookup], LOOKUP_PATIENCE_S)
        return lookup

    def _match(self, hashes: list[bytes]) -> int:
        try:
            return min(self._client.match([block_keys(namespace, hashes) for namespace in self.namespaces]))
        except StoreUnavailable:
            return 0

    def _deposit(self, receipts: list[Receipt]) -> None:
        with contextlib.suppress(StoreUnavailable):
            self._client.deposit(receipts)

    def _add_completed_blocks(self, progress: Progress, scheduled_tokens: int, save: Save) -> None:
        request, first = progress.request, progress.pooled
        hashes = request.block_hashes
        end = min((request.num_computed_tokens + scheduled_tokens) // self._block_size, len(hashes))
        if end > first and self.uses_pool(request):
            save.hashes += hashes[first:end]
            save.parents += [hashes[first - 1] if first else None, *hashes[first : end - 1]]
            save.blocks += [block.block_id for block in self._cache.get_blocks(request.request_id).blocks[0][first:end]]
            progress.pooled = end


def _receipts(request: Request) -> list[Receipt]:
    """From vLLM's own count, which is redone after a failed load, so that it agrees with the reply's usage."""
    ticket, counts = (request.kv_transfer_params or {}).get(TICKET_FIELD), request.prefill_stats
    if not isinstance(ticket, str) or counts is None:
        return []
    return [
        Receipt(ticket, counts.num_local_cached_tokens, counts.num_external_cached_tokens, counts.num_computed_tokens)
    ]
