"""How to start each router under test. Peers come from PyPI through uvx, each in an environment of its own."""

import sys

from ..deploy.ports import free_port
from ..proto.errors import UserError
from .children import find_uvx

# name -> requirement, command
PEERS = {
    "smg": ("smg==1.13.0", "smg launch --disable-tokenizer-autoload --log-level warn"),
    "sglang-router": ("sglang-router==0.3.2", "python -m sglang_router.launch_router --log-level warn"),
    "vllm-router": ("vllm-router==0.1.17", "vllm-router --log-level error"),
}


def router_command(name: str, port: int, workers: list[str]) -> list[str]:
    if name == "kvlane":
        kvlane = [sys.executable, "-m", "kvlane.deploy.cli", "router", f"--port={port}"]
        return [*kvlane, *(f"--worker={url}" for url in workers)]
    if name not in PEERS:
        raise UserError(f"There is no peer {name!r}. Choose among: {', '.join(PEERS)}.")
    requirement, command = PEERS[name]
    addresses = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    return [
        find_uvx(),
        "--from",
        requirement,
        *f"{command} {addresses} --policy cache_aware --worker-urls".split(),
        *workers,
    ]
