import re
import subprocess
import sys


def test_a_million_distinct_prompts_leave_room_for_2000_streams_under_300_mb():
    command = [sys.executable, "-m", "kvlane.benchmarks.placement_cost", "memory"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert int(re.search(r"(\d+) MB", output)[1]) < 220
