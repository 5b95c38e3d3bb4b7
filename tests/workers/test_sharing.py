"""Engines and requests whose bytes differ must share no blocks. These are the ones that the CPU platform cannot run."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from vllm import SamplingParams
from vllm.config import CacheConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

from kvlane.benchmarks.store_rig import RunningStore, chain_of
from kvlane.proto.keys import block_keys
from kvlane.workers import identity
from kvlane.workers.planner import Planner
from support.processes import wait_for

IMAGE = MultiModalFeatureSpec(None, "image", "a client's id", PlaceholderRange(0, 16))


@pytest.mark.parametrize(
    ("extra", "shares"),
    [({}, True), ({"lora_request": LoRARequest("a", 1, "/a")}, False), ({"mm_features": [IMAGE]}, False)],
)
def test_a_request_with_an_adapter_or_an_image_neither_reads_nor_writes_the_store(extra, shares):
    """Even with equal block hashes, as after an adapter is retrained in place or an image's id is reused."""
    hashes = chain_of("prompt", 4)
    request = Request("id", list(range(70)), SamplingParams(), None, block_hashes=hashes, **extra)
    cache = Mock(block_pool=Mock(blocks=[None]))
    cache.get_blocks().blocks = [[Mock(block_id=0)] * 5]
    with RunningStore(dram_bytes=1 << 20) as store:
        store.save(block_keys(b"engine", hashes[:2]), 4096)
        planner = Planner(store.connect(), cache, 16)
        planner.namespaces = [b"engine"]
        wait_for(lambda: planner.tokens_to_load(request, 0) is not None)
        assert planner.tokens_to_load(request, 0) == 32 * shares
        assert bool(planner.plan_step({"id": 70}).save) == shares
        planner.close()


def test_an_fp8_cache_has_another_namespace_even_with_equal_tensors(monkeypatch):
    model = torch.nn.Linear(2, 2)
    monkeypatch.setattr(identity.WorkerHandle, "kvlane_worker", lambda: SimpleNamespace(get_model=lambda: model))
    monkeypatch.setattr(identity, "get_tensor_model_parallel_rank", lambda: 0)
    monkeypatch.setattr(identity, "current_platform", SimpleNamespace(get_device_name=lambda: "H100"))

    def namespace(dtype):
        same = SimpleNamespace(compile_factors=dict, tensor_parallel_size=1)
        parts = dict.fromkeys(("model_config", "attention_config", "parallel_config"), same)
        config = SimpleNamespace(cache_config=CacheConfig(cache_dtype=dtype), **parts)
        cache = SimpleNamespace(kv_cache_groups=[SimpleNamespace(layer_names=[])], kv_cache_layout="")
        return identity.rank_namespace(config, cache, [torch.zeros(1, 8, dtype=torch.uint8)])

    assert namespace("auto") == namespace("auto") != namespace("fp8") != namespace("fp8_e5m2")
