"""Both copiers on every layout that vLLM has. Without a GPU, the Triton kernel runs in its interpreter."""

import itertools
import os
import random

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from kvlane.workers.attachment import MappedPool
from kvlane.workers.copier import CpuCopier
from kvlane.workers.gpu_copier import BlockKernel, GpuCopier
from kvlane.workers.pages import block_bytes, runs_of

BLOCKS = 9
# Memory orders of [layer, block, head, token, content]
ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]


class InterpretedCopier:
    def __init__(self, runs):
        self._kernel = BlockKernel(runs)

    def copy(self, pool, blocks, offsets, *, to_pool):
        self._kernel.launch(pool, blocks, offsets, to_pool)


KERNEL = (GpuCopier, "cuda:0") if torch.cuda.is_available() else (InterpretedCopier, "cpu")


def make_cache(order, dtype, device, tokens=16, content=32, split=1):
    sizes = {"L": 3, "B": BLOCKS * split, "H": 2, "N": tokens, "C": content * dtype.itemsize}
    raw = torch.randint(0, 256, [sizes[axis] for axis in order], dtype=torch.uint8, device=device)
    return raw.permute([order.index(axis) for axis in "LBHNC"])


def check_round_trip(copier_type, cache, dtype):
    runs = runs_of([layer.view(dtype) for layer in cache], BLOCKS)
    by_block = cache.unflatten(1, (BLOCKS, -1))
    size = block_bytes(runs)
    assert size == by_block[:, 0].numel()
    slot = -(-size // 4096) * 4096 + 4096
    descriptor = os.memfd_create("test")
    os.ftruncate(descriptor, 6 * slot)
    pool = MappedPool("test", descriptor, cache.device)
    os.close(descriptor)

    chance = random.Random(size)
    blocks, offsets = chance.sample(range(BLOCKS), 8), chance.sample(range(0, 6 * slot, slot), 4)
    expected = by_block.clone()
    expected[:, blocks[4:]] = by_block[:, blocks[:4]]
    if cache.is_cuda:
        torch.cuda.synchronize()
    copier = copier_type(runs)
    copier.copy(pool.bytes, blocks[:4], offsets, to_pool=True)
    copier.copy(pool.bytes, blocks[4:], offsets, to_pool=False)

    assert torch.equal(by_block, expected)
    for offset in offsets:
        pool.bytes[offset : offset + size] = 0
    assert not pool.bytes.any(), "bytes were written outside the slots"


@pytest.mark.parametrize(("copier", "device"), [(CpuCopier, "cpu"), KERNEL])
class TestRoundTrip:
    @pytest.mark.parametrize(("order", "dtype"), list(itertools.product(ORDERS, [torch.bfloat16, torch.float8_e4m3fn])))
    def test_layouts(self, copier, device, order, dtype):
        check_round_trip(copier, make_cache(order, dtype, device), dtype)

    def test_pages_longer_than_a_tile(self, copier, device):
        check_round_trip(copier, make_cache("LBNHC", torch.float32, device, tokens=64, content=144), torch.float32)

    def test_blocks_that_the_backend_splits(self, copier, device):
        check_round_trip(copier, make_cache("LBHNC", torch.float16, device, split=4), torch.float16)
