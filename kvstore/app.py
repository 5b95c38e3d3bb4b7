"""Runs a store: its node, its Unix socket, its gRPC service and its data port."""

import asyncio
import contextlib
import logging
import socket
import sys
from pathlib import Path

from .daemon import Daemon, check_socket
from .node import Node
from .service import Service
from .settings import StoreSettings
from .transport import Sender

# A transfer's thread needs the GIL after each call, and would wait Python's usual 5 ms while the loop is evicting.
SWITCH_INTERVAL_S = 0.0002

logger = logging.getLogger("kvlane")


async def serve(settings: StoreSettings, secret: str, data_listener: socket.socket) -> None:
    """Runs until cancelled, and then writes out what the disk still lacks."""
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    check_socket(Path(settings.socket))
    node, sender = Node(settings, secret), Sender(data_listener)
    async with contextlib.AsyncExitStack() as resources:
        resources.push_async_callback(node.stop)
        await Daemon(node, secret).listen(Path(settings.socket), resources)
        await Service(node, sender).listen(secret, resources)
        chores = [asyncio.create_task(chore) for chore in (*node.chores(), sender.serve())]
        for chore in chores:
            resources.callback(chore.cancel)
        restored = len(node.cache.disk.slots)
        logger.info("Storing at %s and %s, with %d blocks on disk", settings.socket, node.address, restored)
        for failed in (await asyncio.wait(chores, return_when=asyncio.FIRST_COMPLETED))[0]:
            failed.result()
