"""Runs vLLM's ordinary CUDA wheel on a machine without a GPU, for trying and testing kvlane.

The server, scheduler, prefix cache and connector calls are vLLM's own. Only the compiled CPU kernels, which that
wheel lacks, are replaced by plain PyTorch.
"""

import os

CPU_VARIABLE = "KVLANE_CPU_PLATFORM"


def platform_if_requested() -> str | None:
    """The entry point that every vLLM in this environment calls, so it must stay out of the way by default."""
    return f"{__name__}.platform.TorchCpuPlatform" if os.environ.get(CPU_VARIABLE) == "1" else None
