import pytest

from kvlane.deploy.machine import Machine
from kvlane.deploy.plan import make_plan
from kvlane.deploy.units import parse_size
from kvlane.proto.errors import UserError
from kvlane.workers import launch

GIB = 1 << 30
LAPTOP = Machine([], 8, 16 * GIB)
SERVER = Machine(list("01234567"), 96, 1024 * GIB)


def test_one_worker_for_each_gpu_and_half_the_spare_memory():
    plan = make_plan(SERVER, "m", None, None, [])
    assert [devices.gpus for devices in plan.workers] == [[gpu] for gpu in "01234567"]
    assert plan.pool_bytes == 500 * GIB


@pytest.mark.parametrize("flags", [["-tp", "4"], ["--tensor_parallel_size=4"], ["-tp=2", "-pp", "2"]])
def test_parallel_workers_get_their_own_gpus(flags):
    assert ["".join(devices.gpus) for devices in make_plan(SERVER, "m", None, None, flags).workers] == ["0123", "4567"]


def test_more_workers_than_gpus_share_them():
    workers = make_plan(Machine(["0", "1"], 16, 100 * GIB), "m", 3, None, []).workers
    assert [(devices.gpus, devices.gpu_share) for devices in workers] == [(["0"], 0.5), (["1"], 1), (["0"], 0.5)]
    assert "--gpu-memory-utilization=0.450" in launch.command("m", 1, "s", workers[0], [])


def test_no_gpu_means_two_cpu_workers_and_says_so():
    plan = make_plan(LAPTOP, "m", None, None, [])
    assert [devices.cpu_threads for devices in plan.workers] == [4, 4]
    assert "on the CPU (no GPU found)" in plan.describe()


def test_the_users_flags_replace_defaults():
    command = launch.command("m", 1, "s", launch.Devices(), ["--block_size", "128"])
    assert [part for part in command if "block" in part] == ["--block_size"]


@pytest.mark.parametrize(
    ("machine", "pool", "flags", "advice"),
    [
        (Machine([], 2, 4 * GIB), None, [], "lower --workers"),
        (LAPTOP, 12 * GIB, [], "Lower --dram"),
        (LAPTOP, 200, [], "Give a unit"),
        (SERVER, None, ["-tp", "16"], "Lower --tensor-parallel-size"),
        (SERVER, None, ["-tp", "x"], "whole number"),
        (SERVER, None, ["--host=0.0.0.0"], "Remove --host"),
        (SERVER, None, ["--kv-transfer-config.kv_role", "x"], "Remove --kv-transfer-config"),
    ],
)
def test_impossible_plans_say_what_to_do(machine, pool, flags, advice):
    with pytest.raises(UserError, match=advice):
        make_plan(machine, "m", None, pool, flags)


@pytest.mark.parametrize(("text", "size"), [("200GB", 200 * 10**9), (" 1.5 TiB", 3 << 39), ("4g", 4 * 10**9)])
def test_sizes(text, size):
    assert parse_size("--dram", text) == size


@pytest.mark.parametrize("text", ["", "0", "-1GB", "1,5GB", "lots", "3 apples", "1GB 2GB", "1e9"])
def test_bad_sizes(text):
    with pytest.raises(UserError, match="--dram must be a size"):
        parse_size("--dram", text)
