import sys
import time

import psutil

KVLANE = [sys.executable, "-m", "kvlane.deploy.cli"]


def wait_for(condition, seconds=20, interval=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(interval)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
