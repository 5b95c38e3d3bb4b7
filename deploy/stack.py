"""A store, workers and a router on this machine, run according to a plan."""

import asyncio
import contextlib
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Any

import httpx
import msgspec
from rich.console import Console

from ..kvstore.disk_folder import claim_folder
from ..kvstore.settings import StoreSettings
from ..proto.addresses import local_address
from ..proto.errors import UserError
from ..proto.secret import SECRET_VARIABLE
from ..router.app import Router
from ..router.settings import RouterSettings
from ..workers import launch
from . import services
from .machine import inspect_machine
from .models import check_model
from .plan import Plan, make_plan
from .ports import claim
from .supervisor import Spec, Supervised

START_TIMEOUT_S = 7200  # a large model may have to be downloaded
PROGRESS_INTERVAL_S = 30
STORE_GRACE_S = 15  # to finish writing to its disk


@dataclass
class Stack:
    url: str
    folder: Path
    processes: dict[str, Supervised]
    admin: httpx.AsyncClient

    async def stats(self) -> dict[str, Any]:
        return (await self.admin.get("/stats")).raise_for_status().json()


def plan_for_this_machine(model: str, workers: int | None, pool_bytes: int | None, vllm_flags: Sequence[str]) -> Plan:
    if not find_spec("vllm"):
        raise UserError("Workers need vLLM. In kvlane's folder, run: pip install '.[vllm]'")
    plan = make_plan(inspect_machine(), model, workers, pool_bytes, vllm_flags)
    check_model(model)
    return plan


@contextlib.asynccontextmanager
async def running(plan: Plan, settings: RouterSettings, store: StoreSettings, console: Console) -> AsyncIterator[Stack]:
    """Enters once every part is ready. However it is left, nothing stays running."""
    Router(settings)  # checks the settings before anything starts
    if store.disk:
        os.close(claim_folder(Path(store.disk)))
    async with contextlib.AsyncExitStack() as resources:
        addresses = [(settings.host, settings.port), (store.host, store.port, "--store-port")]
        router_port, store_port, *worker_ports = (
            resources.enter_context(claim(*address)).getsockname()[1]
            for address in [*addresses, *[("127.0.0.1", 0)] * len(plan.workers)]
        )
        folder = Path(tempfile.mkdtemp(prefix="kvlane-"))  # private to this user
        store = msgspec.structs.replace(
            store, socket=str(folder / "store.sock"), dram_bytes=plan.pool_bytes, port=store_port
        )
        settings = msgspec.structs.replace(
            settings,
            port=router_port,
            workers=[f"{_worker_name(index)}=http://127.0.0.1:{port}" for index, port in enumerate(worker_ports)],
            stores=[local_address(store.host, store_port)],
            secret_lasts=bool(settings.secret),
            secret=settings.secret or secrets.token_urlsafe(32),
        )
        admin = httpx.AsyncClient(
            base_url=settings.url,
            headers={"authorization": f"Bearer {settings.secret}"},
            verify=False,  # this is our own child, whose certificate names the outside address
            trust_env=False,
        )
        processes = {
            spec.name: Supervised(spec, folder, console.print) for spec in _specs(plan, settings, store, worker_ports)
        }
        stack = Stack(settings.url, folder, processes, await resources.enter_async_context(admin))
        console.print(plan.describe())
        tasks = {name: asyncio.create_task(_run_in_turn(process, processes)) for name, process in processes.items()}
        keeps_logs = False
        try:
            await _wait_until_ready(stack, list(tasks.values()), console)
            yield stack
        except Exception:
            keeps_logs = True
            raise
        finally:
            # The router goes first, so that requests under way still have their workers.
            for batch in ([tasks.pop("router")], list(tasks.values())):
                for task in batch:
                    task.cancel()
                await asyncio.shield(asyncio.gather(*batch, return_exceptions=True))
            if not keeps_logs:
                shutil.rmtree(folder, ignore_errors=True)


def _worker_name(index: int) -> str:
    """The same in the router's reports and among the processes, which is how readiness is matched."""
    return f"worker-{index}"


def _specs(plan: Plan, settings: RouterSettings, store: StoreSettings, worker_ports: list[int]) -> list[Spec]:
    assert settings.secret
    service, secret = [sys.executable, "-m", services.__name__], {SECRET_VARIABLE: settings.secret}
    for_router, for_store = (
        {services.SETTINGS_VARIABLE: msgspec.json.encode(chosen).decode()} for chosen in (settings, store)
    )
    return [
        Spec("store", [*service, "store"], for_store | secret, STORE_GRACE_S),
        Spec("router", [*service, "router"], for_router, settings.shutdown_timeout_s + 2),
        *(
            Spec(
                _worker_name(index),
                launch.command(plan.model, port, store.socket, devices, plan.vllm_flags),
                launch.environment(devices) | secret,
                after=_neighbour_before(plan, index),
                phases=launch.START_PHASES,
            )
            for index, (devices, port) in enumerate(zip(plan.workers, worker_ports, strict=True))
        ),
    ]


def _neighbour_before(plan: Plan, index: int) -> str | None:
    devices = plan.workers[index]
    neighbours = [_worker_name(earlier) for earlier in range(index) if plan.workers[earlier] == devices]
    return neighbours[-1] if neighbours and launch.must_start_alone(devices, plan.vllm_flags) else None


async def _run_in_turn(process: Supervised, processes: dict[str, Supervised]) -> None:
    if process.spec.after:
        process.phase = f"waiting for {process.spec.after}"
        await processes[process.spec.after].was_ready.wait()
    await process.run()


async def _wait_until_ready(stack: Stack, tasks: list[asyncio.Task[None]], console: Console) -> None:
    started, shown, shown_at = monotonic(), "", 0.0
    workers = [process for name, process in stack.processes.items() if name.startswith("worker")]
    while not all(process.was_ready.is_set() for process in stack.processes.values()):
        for failed in (await asyncio.wait(tasks, timeout=0.5, return_when=asyncio.FIRST_COMPLETED))[0]:
            failed.result()
        with contextlib.suppress(httpx.HTTPError):
            stats = await stack.stats()
            ready = ["router", *["store"] * bool(stats["store"]), *(w["name"] for w in stats["workers"] if w["up"])]
            for name in ready:
                stack.processes[name].was_ready.set()
        elapsed = monotonic() - started
        progress = "; ".join(f"{w.spec.name} {'ready' if w.was_ready.is_set() else w.phase}" for w in workers)
        if progress != shown or elapsed - shown_at > PROGRESS_INTERVAL_S:
            console.print(f"{elapsed:4.0f} s  {progress}", style="dim")
            shown, shown_at = progress, elapsed
        if elapsed > START_TIMEOUT_S:
            raise UserError(f"The workers were not ready after {START_TIMEOUT_S} s. Their logs are in {stack.folder}")


async def serve(plan: Plan, settings: RouterSettings, store: StoreSettings, console: Console) -> None:
    async with running(plan, settings, store, console) as stack:
        console.print(f"Ready at {stack.url} (process {os.getpid()}; logs in {stack.folder}). Ctrl-C stops everything.")
        try:
            await asyncio.Future()
        finally:
            with contextlib.suppress(OSError):  # the terminal may be gone
                console.print("Stopping")
