"""kvlane's KV connector: the hooks that vLLM calls, handed on to the planner and the mover.

vLLM makes one instance in its scheduler and one beside each rank's model.
"""

import logging
from functools import partial
from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ..kvstore.client import StoreClient
from ..proto.errors import UserError
from ..proto.secret import cluster_secret
from .identity import rank_namespace, why_unsupported
from .mover import Mover
from .pages import block_bytes, runs_of
from .planner import Planner
from .steps import FinishedSaves, RankIdentity, StepOrders

logger = logging.getLogger("vllm.kvlane")


# SupportsHMA lets hybrid models start with their usual cache. They then run without the pool.
class KvlaneConnector(KVConnectorBase_V1, SupportsHMA):
    _cache_hit_source = CacheHitSource.HOST

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if not (path := self._kv_transfer_config.kv_connector_extra_config.get("store")):
            raise UserError("kv_connector_extra_config lacks `store`. Use the flags from: kvlane store flags")
        self._connect = partial(StoreClient, path, cluster_secret())
        self._layers: dict[str, torch.Tensor] = {}
        self._identity: RankIdentity | None = None
        self._mover: Mover | None = None

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return False

    def shutdown(self) -> None:
        if self._mover:
            self._mover.close()
        if self._kv_cache_manager:
            self._planner.close()

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._planner = Planner(self._connect(), kv_cache_manager, self._vllm_config.cache_config.block_size)

    def set_xfer_handshake_metadata(self, metadata: dict[int, KVConnectorHandshakeMetadata]) -> None:
        namespaces = [rank.namespace for rank in metadata.values() if isinstance(rank, RankIdentity)]
        if len(namespaces) == self._vllm_config.parallel_config.world_size:  # a block is of no use without every rank
            self._planner.namespaces = namespaces

    def may_load_async(self, request: Request) -> bool:
        return self._planner.uses_pool(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._planner.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._planner.load(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepOrders:
        return self._planner.plan_step(scheduler_output.num_scheduled_tokens)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if isinstance(finished := connector_output.kv_connector_worker_meta, FinishedSaves):
            self._planner.saves_finished(finished)

    def has_pending_block_frees(self) -> bool:
        return self._planner.is_saving

    def has_pending_push_work(self) -> bool:
        return self._planner.is_saving

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._planner.forget(request)
        return False, None

    # Beside the model

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._layers = kv_caches

    def on_kv_cache_ready(self) -> None:
        # Not at registration: pinning from another thread would break the capture of CUDA graphs that follows it.
        try:
            self._attach()
        except Exception as error:
            logger.warning("kvlane: %s; using routing and the GPU's cache only", error, exc_info=True)

    def _attach(self) -> None:
        cache = self._kv_cache_config
        if obstacle := why_unsupported(self._vllm_config, cache):
            raise NotImplementedError(f"the pool does not support {obstacle}")
        layers = [self._layers[name] for name in cache.kv_cache_groups[0].layer_names]
        runs = runs_of(layers, cache.num_blocks)
        if block_bytes(runs) != cache.kv_cache_groups[0].page_size_bytes:
            raise NotImplementedError("the pool does not support padded KV pages")
        namespace = rank_namespace(self._vllm_config, cache, layers)
        self._mover = Mover(self._connect, namespace, runs)
        self._identity = RankIdentity(namespace)

    def get_handshake_metadata(self) -> RankIdentity | None:
        return self._identity

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._mover:
            for load in self._orders().loads:
                self._mover.start_load(load)

    def wait_for_save(self) -> None:
        if self._mover and (save := self._orders().save):
            self._mover.start_save(save)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        loads = self._mover.take_finished_loads() if self._mover else {}
        failed = {request_id for request_id, succeeded in loads.items() if not succeeded}
        return KVConnectorTransferResults(finished_recving=set(loads), failed_recving=failed)

    def build_connector_worker_meta(self) -> FinishedSaves | None:
        return self._mover.take_finished_saves() if self._mover else None

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Whole blocks are loaded before their request runs."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """Whole blocks are saved after the step."""

    def _orders(self) -> StepOrders:
        orders = self._get_connector_metadata()
        assert isinstance(orders, StepOrders)
        return orders
