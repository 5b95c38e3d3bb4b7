"""Whether an engine can use the pool, and which other engines produce the very same bytes."""

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
import vllm
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.model_loader.weight_checksum import compute_tensor_digests
from vllm.platforms import current_platform
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..proto.keys import namespace_of


class WorkerHandle:
    """A --worker-extension-cls. vLLM gives a connector no way to reach the model, so this notes the worker."""

    kvlane_worker: ClassVar["weakref.ref[Any] | None"] = None

    def __new__(cls, *_: Any, **__: Any) -> Self:
        worker = super().__new__(cls)
        WorkerHandle.kvlane_worker = weakref.ref(worker)
        return worker


def why_unsupported(config: VllmConfig, cache: KVCacheConfig) -> str | None:
    """What keeps this engine's blocks from being shared safely, if anything does."""
    parallel, groups = config.parallel_config, cache.kv_cache_groups
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    hash_algorithm = config.cache_config.prefix_caching_hash_algo
    failure_policy = config.kv_transfer_config and config.kv_transfer_config.kv_load_failure_policy
    obstacles = {
        "a sliding-window or hybrid model": [group.manager_cls for group in groups] != [FullAttentionManager],
        "prefix caching turned off": not config.cache_config.enable_prefix_caching,
        "hashes finer than a block": any(cache.hash_block_size not in (None, g.block_size) for g in groups),
        "pipeline, data or context parallelism": parallel.pipeline_parallel_size > 1
        or parallel.data_parallel_size > 1
        or context_ranks > 1,
        "speculative decoding": config.speculative_config is not None,
        "weights that change while serving": config.weight_transfer_config is not None,
        "a --prefix-caching-hash-algo other than sha256_cbor": hash_algorithm != "sha256_cbor",
        "a kv_load_failure_policy other than recompute": failure_policy != "recompute",
        "an engine without kvlane's --worker-extension-cls": not parallel.worker_extension_cls.endswith(
            WorkerHandle.__name__
        ),
    }
    return next((obstacle for obstacle, present in obstacles.items() if present), None)


def rank_namespace(config: VllmConfig, cache: KVCacheConfig, layers: Sequence[torch.Tensor]) -> bytes:
    """The namespace of this process's share of each block. Reads all the weights once."""
    worker = WorkerHandle.kvlane_worker and WorkerHandle.kvlane_worker()
    assert worker
    attention = [
        config.compilation_config.static_forward_context[name] for name in cache.kv_cache_groups[0].layer_names
    ]
    return namespace_of(
        {
            "versions": [vllm.__version__, str(torch.__version__)],
            "device": current_platform.get_device_name(),
            "weights": compute_tensor_digests(worker.get_model()),
            "model": config.model_config.compile_factors(),
            "cache": config.cache_config.compile_factors(),
            "attention": config.attention_config.compile_factors(),
            "backends": [type(getattr(layer, "impl", layer)).__qualname__ for layer in attention],
            # Quantised caches keep their scales in buffers, which the weight digests leave out.
            "scales": [[scale.float().tolist() for scale in layer.buffers(recurse=False)] for layer in attention],
            "layout": [cache.kv_cache_layout, [(str(layer.dtype), *layer.shape[1:]) for layer in layers]],
            "rank": [get_tensor_model_parallel_rank(), config.parallel_config.tensor_parallel_size],
        }
    )
