"""How to start each router under test. Peers come from PyPI through uvx, each in an environment of its own."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..deploy import warden
from ..deploy.ports import free_port
from ..proto.errors import UserError

# name -> requirement, command
PEERS = {
    "smg": ("smg==1.13.0", "smg launch --disable-tokenizer-autoload --log-level warn"),
    "sglang-router": ("sglang-router==0.3.2", "python -m sglang_router.launch_router --log-level warn"),
    "vllm-router": ("vllm-router==0.1.17", "vllm-router --log-level error"),
}


@dataclass
class Started:
    process: subprocess.Popen[bytes]
    log: Path

    def _tree(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    def cpu_seconds(self) -> float:
        """From each process's CPU clock, whose id Linux derives from the pid. /proc counts only whole 10 ms."""
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self._tree())

    def memory_bytes(self) -> int:
        """Of the largest process, which leaves out uvx."""
        return max(process.memory_info().rss for process in self._tree())


def router_command(name: str, port: int, workers: list[str]) -> list[str]:
    if name == "kvlane":
        kvlane = [sys.executable, "-m", "kvlane.deploy.cli", "router", f"--port={port}"]
        return [*kvlane, *(f"--worker={url}" for url in workers)]
    if name not in PEERS:
        raise UserError(f"There is no peer {name!r}. Choose among: {', '.join(PEERS)}.")
    if not (uvx := shutil.which("uvx", path=str(Path(sys.executable).parent)) or shutil.which("uvx")):
        raise UserError("The peers are started with uvx. Install it with: pip install uv")
    requirement, command = PEERS[name]
    addresses = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    return [uvx, "--from", requirement, *f"{command} {addresses} --policy cache_aware --worker-urls".split(), *workers]


@contextlib.contextmanager
def started(command: list[str]) -> Iterator[Started]:
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            warden.wrap(command, 1), stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        ) as process,
    ):
        yield Started(process, Path(log.name))
