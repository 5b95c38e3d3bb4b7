"""The vLLM platform that selects the PyTorch stand-ins."""

from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        # On an architecture it does not know, vLLM picks the model runner that needs no Triton.
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        """There are none to import."""

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if vllm_config.speculative_config or vllm_config.cache_config.cache_dtype != "auto":
            raise ValueError("kvlane's CPU workers support neither speculative decoding nor --kv-cache-dtype")
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.TorchCpuWorker"
        vllm_config.compilation_config.custom_ops = ["none"]
        super().check_and_update_config(vllm_config)
