"""The store and the router as processes.

python -m kvlane.deploy.services store SOCKET POOL_BYTES
python -m kvlane.deploy.services router    # with its settings, which hold keys, in the environment
"""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from ..kvstore.daemon import Daemon
from ..proto.errors import UserError
from ..proto.secret import cluster_secret
from ..router.app import Router
from ..router.settings import RouterSettings
from .ports import claim

SETTINGS_VARIABLE = "KVLANE_ROUTER_SETTINGS"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_until_signal(work: Coroutine[Any, Any, None]) -> bool:
    """Cancels `work` at the first stop signal, and lets it clean up. Returns whether it finished by itself."""

    async def main() -> bool:
        task = asyncio.create_task(work)
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        with contextlib.suppress(asyncio.CancelledError):
            await task
        return not task.cancelled()

    return uvloop.run(main())


def run_router(settings: RouterSettings) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    with claim(settings.host, settings.port) as listener:
        settings = msgspec.structs.replace(settings, port=listener.getsockname()[1])
        run_until_signal(Router(settings).serve(listener))


if __name__ == "__main__":
    try:
        if sys.argv[1] == "store":
            run_until_signal(Daemon(int(sys.argv[3]), cluster_secret()).serve(Path(sys.argv[2])))
        else:
            run_router(msgspec.json.decode(os.environ[SETTINGS_VARIABLE], type=RouterSettings))
    except UserError as error:
        sys.exit(str(error))
