"""vLLM's CPU worker, with the stand-in kernels installed."""

from typing import Any

import torch
from vllm import _cpu_ops
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.cpu import sampler
from vllm.v1.worker.cpu_worker import CPUWorker

from . import attention, batching, sampling


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for module in (attention, batching, sampling):
            for name in module.__all__:
                setattr(_cpu_ops, name, getattr(module, name))
        sampler.apply_top_k_top_p = apply_top_k_top_p_pytorch  # the default needs a GPU's Triton
        torch.ops._C.init_cpu_memory_env = lambda numa_nodes: None  # pyright: ignore[reportAttributeAccessIssue]
        super().__init__(*args, **kwargs)
