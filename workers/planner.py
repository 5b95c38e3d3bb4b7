"""The connector's half in vLLM's scheduler: decides what to load and save.

Every request is looked up, even one that the GPU holds whole, since that renews its lease. What the pool holds beyond
the GPU's own hit is loaded while the request waits; if that fails, vLLM recomputes and does not load again. Every full
block that the pool lacks is saved in the step that completes it. The planner keeps a reference on each block being
saved, so an abort or a preemption cannot hand it to another request in mid-copy.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic

import msgspec
from msgspec import structs
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from ..kvstore.client import StoreClient
from ..proto.keys import block_keys
from ..proto.leases import MAX_NAME_LENGTH, TERMS_FIELD, Terms
from ..proto.receipts import Receipt
from ..proto.store import Found, Lookup, Run
from .lookups import Inquiry, StoreLine
from .prefill_clock import PrefillClock
from .steps import FinishedSaves, Load, Save, StepOrders

ANSWER_LIFE_S = 2  # where there is a disk. Blocks may be demoted while their request waits for room on the GPU.

logger = logging.getLogger("vllm.kvlane")


@dataclass
class Progress:
    request: Request
    terms: Terms
    wants_receipt: bool
    inquiry: Inquiry | None = None
    look_up_at: float = -math.inf
    pooled: int = 0  # leading blocks that the pool holds, or has been sent
    through_dram: float = math.inf  # where they first were, as in Found
    through_disk: float = math.inf
    first_to_load: int = 0
    prefill: tuple[float, int] | None = None  # its start, and the tokens cached by then
    has_run: bool = False

    def take(self, found: Found) -> None:
        self.inquiry, self.pooled = None, found.blocks
        self.look_up_at = monotonic() + ANSWER_LIFE_S if found.may_demote else math.inf
        if found.blocks > found.through_dram:
            self.through_dram = min(self.through_dram, found.through_dram)
        if found.blocks > found.through_disk:
            self.through_disk = min(self.through_disk, found.through_disk)


@dataclass
class SaveInFlight:
    blocks: list[KVCacheBlock]
    ranks_left: int


class Planner:
    def __init__(self, client: StoreClient, cache: KVCacheManager, block_size: int) -> None:
        self.namespaces: list[bytes] = []  # one for each rank; none if this engine cannot use the pool
        self._line = StoreLine(client)
        self._cache = cache
        self._block_size = block_size
        self._clock = PrefillClock()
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
        progress = self._requests.get(request.request_id) or self._begin(request, local_tokens)
        progress.first_to_load = local_tokens // self._block_size
        if request.has_failed_kv_load:
            progress.pooled = 0
            return 0
        if not progress.inquiry and progress.look_up_at <= monotonic() and self.uses_pool(request):
            chains = [block_keys(namespace, request.block_hashes) for namespace in self.namespaces]
            if request.block_hashes:
                progress.inquiry = Inquiry(self._line, Lookup(chains, progress.terms, progress.first_to_load))
        if progress.inquiry:
            if not (found := progress.inquiry.answer()):
                return None
            progress.take(found)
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
                if not progress.has_run:
                    progress.has_run, progress.prefill = True, (monotonic(), progress.request.num_computed_tokens)
                    receipts += self._receipts(progress)
                elif progress.prefill:
                    self._time_prefill(progress)
        if receipts:
            self._line.deposit(receipts)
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
        if progress := self._requests.pop(request.request_id, None):
            self._time_prefill(progress)

    def close(self) -> None:
        self._line.close()

    def _begin(self, request: Request, local_tokens: int) -> Progress:
        try:
            given = msgspec.convert((request.kv_transfer_params or {}).get(TERMS_FIELD, {}), Terms)
        except msgspec.ValidationError as error:
            logger.warning("Ignoring kv_transfer_params.%s, and storing nothing under a lease: %s", TERMS_FIELD, error)
            given = Terms(ttl_s=0)
        recompute_s = self._block_size * self._clock.seconds_per_token(local_tokens, request.num_tokens)
        ticket = given.ticket or request.request_id[-MAX_NAME_LENGTH:]
        terms = structs.replace(given, ticket=ticket, recompute_s=recompute_s)
        progress = self._requests[request.request_id] = Progress(request, terms, wants_receipt=bool(given.ticket))
        return progress

    def _time_prefill(self, progress: Progress) -> None:
        if progress.prefill and progress.request.num_output_tokens:
            (started, cached), progress.prefill = progress.prefill, None
            self._clock.add(cached, progress.request.num_prompt_tokens, monotonic() - started)

    def _add_completed_blocks(self, progress: Progress, scheduled_tokens: int, save: Save) -> None:
        request, first = progress.request, progress.pooled
        hashes = request.block_hashes
        end = min((request.num_computed_tokens + scheduled_tokens) // self._block_size, len(hashes))
        if end > first and self.uses_pool(request) and request.num_prompt_tokens >= progress.terms.min_tokens:
            save.runs.append(Run.of(hashes, first, progress.terms, end))
            save.blocks += [block.block_id for block in self._cache.get_blocks(request.request_id).blocks[0][first:end]]
            progress.pooled = end

    def _receipts(self, progress: Progress) -> list[Receipt]:
        """From vLLM's own count, which is redone after a failed load, so that it agrees with the reply's usage."""
        if not progress.wants_receipt or (counts := progress.request.prefill_stats) is None:
            return []
        gpu = counts.num_local_cached_tokens
        cached = gpu + counts.num_external_cached_tokens
        dram, disk = (
            int(min(max(blocks * self._block_size, gpu), cached))
            for blocks in (progress.through_dram, progress.through_disk)
        )
        return [Receipt(progress.terms.ticket, gpu, dram - gpu, disk - dram, cached - disk, counts.num_computed_tokens)]
