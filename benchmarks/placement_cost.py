"""Times the choice of a worker in fleets of several sizes, and measures the tables after a million distinct prompts.

python -m kvlane.benchmarks.placement_cost [time|memory]
"""

import random
import statistics
import sys
from collections import deque
from pathlib import Path
from time import perf_counter

from ..router.dispatcher import Dispatcher, Job
from ..router.fleet import Fleet, Profile
from ..router.placement import Placement
from ..router.policies import POLICIES
from ..router.prompt import Prompt
from ..router.usage import Usage

TEXT = memoryview(random.Random(0).randbytes(500_000))
RUNNING_PER_WORKER = 3


def dispatcher_for(workers: int, kv_tokens: int | None, policy: str = "cost") -> Dispatcher:
    fleet = Fleet()
    for number in range(workers):
        fleet.mark_up(fleet.add(f"worker-{number}"), Profile({"model": {}}, kv_tokens, 64))
    fleet.group_for("model")
    return Dispatcher(fleet, POLICIES[policy], queue_timeout_s=60)


def job_for(conversation: int, size: int) -> Job:
    return Job("tenant", "model", Prompt(b"%d" % conversation, TEXT[:size], 1000))


def choice_times_us(workers: int, policy: str) -> list[float]:
    """On a loaded fleet, with agent turns of 100 to 500 kB of which one in eight starts a conversation."""
    dispatcher, chance = dispatcher_for(workers, 2_000_000, policy), random.Random(1)
    running: deque[tuple[int, Placement]] = deque()
    times, now, finished = [], 1.0, None
    for number in range(20_000):
        conversation, size = finished if finished and number % 8 else (number, chance.randint(100_000, 400_000))
        job = job_for(conversation, size + 4000)
        started = perf_counter()
        dispatcher.consider(job, now)
        times.append((perf_counter() - started) * 1e6)
        now += 3 / (RUNNING_PER_WORKER * workers)
        if placement := dispatcher.submit(job, now):
            running.append((conversation, placement))
        dispatcher.withdraw(job)
        if len(running) > RUNNING_PER_WORKER * workers:
            conversation, placement = running.popleft()
            dispatcher.finish(placement, now, Usage(placement.need.tokens, None, 200), True)
            finished = conversation, placement.need.prompt.size
    return times[len(times) // 2 :]


def peak_memory_mb(prompts: int) -> float:
    """With caches too large to evict anything, so that only the router's own bounds hold."""
    dispatcher, chance = dispatcher_for(4, 10**12), random.Random(2)
    for number in range(prompts):
        placement = dispatcher.submit(job_for(number, chance.choice((500, 5000, 50_000))), 1 + number)
        assert placement
        dispatcher.finish(placement, 2 + number, Usage(placement.need.tokens, 0, 10), True)
    # Not getrusage, whose peak is inherited from the parent process.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def main(parts: list[str]) -> None:
    if "memory" in parts:
        print(f"Peak memory after 1,000,000 distinct prompts: {peak_memory_mb(1_000_000):.0f} MB")
    for policy in POLICIES if "time" in parts else ():
        for workers in (4, 100, 1000):
            times = choice_times_us(workers, policy)
            mean, p99 = statistics.mean(times), statistics.quantiles(times, n=100)[-1]
            print(f"{policy:<16}{workers:>5} workers: mean {mean:5.1f} µs, 99th percentile {p99:5.1f} µs")


if __name__ == "__main__":
    main(sys.argv[1:] or ["memory", "time"])
