"""Decides what to run on a machine: how many workers, on which devices, with how large a pool. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..proto.errors import UserError
from ..workers import launch
from ..workers.launch import Devices
from .machine import Machine
from .units import show_size

CPU_WORKERS = 2
CPU_POOL_BYTES = 2 << 30
MIN_POOL_BYTES = 16 << 20
PROCESS_BYTES = 3 << 30  # of host memory, for each rank of a worker
POOL_SHARE = 0.5  # of the memory that the workers leave


@dataclass(frozen=True)
class Plan:
    model: str
    workers: list[Devices]
    pool_bytes: int
    vllm_flags: Sequence[str]

    def describe(self) -> str:
        count, gpus = len(self.workers), {gpu for devices in self.workers for gpu in devices.gpus}
        place = f"{len(gpus)} GPU{'s' * (len(gpus) > 1)}" if gpus else "the CPU (no GPU found)"
        workers = f"{count} vLLM worker{'s' * (count > 1)}"
        return f"{self.model}: {workers} on {place}, with a shared pool of {show_size(self.pool_bytes)}"


def make_plan(
    machine: Machine, model: str, workers: int | None, pool_bytes: int | None, vllm_flags: Sequence[str]
) -> Plan:
    launch.check_flags(vllm_flags)
    ranks = launch.gpus_per_worker(vllm_flags)
    if machine.gpus:
        devices = _share_gpus(machine.gpus, ranks, workers)
    else:
        count = workers or CPU_WORKERS
        devices = [Devices(cpu_threads=max(1, machine.cores // (count * ranks)))] * count

    needed = len(devices) * ranks * PROCESS_BYTES
    spare = machine.free_bytes - needed
    if spare < MIN_POOL_BYTES / POOL_SHARE:
        raise UserError(
            f"Too little memory: the workers need about {show_size(needed)}, and {show_size(machine.free_bytes)} "
            "is free. Free some, or lower --workers."
        )
    if pool_bytes is None and not machine.gpus:
        pool_bytes = min(int(spare * POOL_SHARE), CPU_POOL_BYTES)
    return Plan(model, devices, size_pool(pool_bytes, spare), vllm_flags)


def size_pool(asked: int | None, spare: int) -> int:
    size = int(spare * POOL_SHARE) if asked is None else asked
    if size < MIN_POOL_BYTES:
        raise UserError(f"--dram of {show_size(size)} is too small to be of use. Give a unit, as in 200GB.")
    if size > spare:
        raise UserError(
            f"Too little memory for a pool of {show_size(size)}: {show_size(spare)} is spare. Lower --dram."
        )
    return size >> 20 << 20


def _share_gpus(gpus: list[str], ranks: int, workers: int | None) -> list[Devices]:
    sets = [gpus[start : start + ranks] for start in range(0, len(gpus) - ranks + 1, ranks)]
    if not sets:
        raise UserError(f"Each worker needs {ranks} GPUs, and there are {len(gpus)}. Lower --tensor-parallel-size.")
    places = [index % len(sets) for index in range(workers or len(sets))]
    return [Devices(sets[place], 1 / places.count(place)) for place in places]
