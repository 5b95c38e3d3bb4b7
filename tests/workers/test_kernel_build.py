import os
import subprocess
import sys

# In a process of its own, because Triton's interpreter cannot be switched off again.
BUILD = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from kvlane.workers import gpu_copier

kernel = gpu_copier._move
types = dict(zip(kernel.arg_names, ["*i64"] * 4 + ["i32"] * 2 + ["constexpr"] * 2))
aligned = {(index,): [["tt.divisibility", 16]] for index in (0, 1)}
for to_pool in (True, False):
    source = ASTSource(kernel, types, {"tile_words": gpu_copier.TILE_BYTES // 8, "to_pool": to_pool}, aligned)
    print(triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": gpu_copier.WARPS}).asm["ptx"])
"""


def test_the_kernel_compiles_for_an_h100_with_16_byte_accesses(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    ptx = subprocess.run([sys.executable, "-c", BUILD], env=environment, capture_output=True, text=True, check=True)
    stores = [line for line in ptx.stdout.splitlines() if "st.global" in line]
    assert stores and all("st.global.v2.b64" in line for line in stores)
