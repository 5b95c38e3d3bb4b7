import re
import subprocess

import pytest

from support.processes import KVLANE


@pytest.mark.vllm
def test_the_demo_shows_gpu_hits_and_a_turn_from_the_pool(tmp_path):
    result = subprocess.run([*KVLANE, "demo"], capture_output=True, text=True, cwd=tmp_path, timeout=550)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = re.findall(r"^ +\d +(worker-\d) +(\d+) +(\d+) +(\d+) +(\d+) +[\d,]+ ms$", result.stdout, re.MULTILINE)
    workers = [row[0] for row in rows]
    assert workers == [workers[0]] * 3 + [workers[3]] * 2 and workers[0] != workers[3]
    for (_, *counts), source in zip(rows, ["computed", "gpu", "gpu", "dram", "gpu"], strict=True):
        prompt, *parts = map(int, counts)
        assert sum(parts) == prompt
        assert dict(zip(["gpu", "dram", "computed"], parts, strict=True))[source] > 0.85 * prompt
