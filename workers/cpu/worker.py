"""vLLM's CPU worker, with the stand-in kernels installed."""

from typing import Any

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

from . import attention, batching, sampling


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for module in (attention, batching, sampling):
            for name in module.__all__:
                setattr(_cpu_ops, name, getattr(module, name))
        torch.ops._C.init_cpu_memory_env = lambda numa_nodes: None  # pyright: ignore[reportAttributeAccessIssue]
        super().__init__(*args, **kwargs)
