"""The connector's half beside the model: carries out loads and saves, off the model's thread and stream.

Loads and saves each have a thread, a store connection and a copier, so a long save never delays a waiting request.
Their queues are bounded by the GPU's cache, since every job holds blocks of it.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import torch

from ..kvstore.client import StoreClient, StoreUnavailable
from ..proto.keys import block_keys
from ..proto.store import Pin, Reserve, Run
from .attachment import Attachment
from .copier import make_copier
from .pages import block_bytes
from .steps import FinishedSaves, Load, Save

logger = logging.getLogger("vllm.kvlane")

Name = TypeVar("Name")


class Lane(Generic[Name]):
    """Transfers in one direction, one after another."""

    def __init__(self, client: StoreClient, attachment: Attachment, runs: Sequence[torch.Tensor]) -> None:
        self._client = client
        self._attachment = attachment
        self._copier = make_copier(runs)
        self._thread = ThreadPoolExecutor(1, "kvlane-transfer")
        self._jobs: dict[Name, Future[bool]] = {}

    def submit(
        self, name: Name, request: Pin | Reserve, blocks: list[int], after: torch.cuda.Event | None = None
    ) -> None:
        self._jobs[name] = self._thread.submit(self._transfer, request, blocks, after)

    def take_finished(self) -> dict[Name, bool]:
        """For each job that has ended, whether all its blocks were copied."""
        return {name: self._jobs.pop(name).result() for name, job in list(self._jobs.items()) if job.done()}

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._client.close()

    def _transfer(self, request: Pin | Reserve, blocks: list[int], after: torch.cuda.Event | None) -> bool:
        if (pool := self._attachment.pool) is None:
            return False
        try:
            with self._client.granted(request, pool.id) as offsets:
                granted = [(block, at) for block, at in zip(blocks, offsets, strict=True) if at is not None]
                if granted:
                    block_ids, slots = zip(*granted, strict=True)
                    self._copier.copy(pool.bytes, block_ids, slots, to_pool=isinstance(request, Reserve), after=after)
            return len(granted) == len(blocks)
        except StoreUnavailable:
            return False
        except Exception:
            logger.exception("A KV copy failed, and counts as a miss")
            return False


class Mover:
    def __init__(self, connect: Callable[[], StoreClient], namespace: bytes, runs: Sequence[torch.Tensor]) -> None:
        self._namespace = namespace
        self._block_bytes = block_bytes(runs)
        self._device = runs[0].device
        self._attachment = Attachment(connect(), self._device)
        self._loads = Lane[str](connect(), self._attachment, runs)
        self._saves = Lane[int](connect(), self._attachment, runs)
        if (pool := self._attachment.pool) and len(pool.bytes) < self._block_bytes:
            logger.warning("kvlane: the pool cannot hold one block of %d bytes; raise --dram", self._block_bytes)

    def start_load(self, load: Load) -> None:
        self._loads.submit(load.request_id, Pin(block_keys(self._namespace, load.hashes)), load.blocks)

    def start_save(self, save: Save) -> None:
        """Call on the model's thread, once the step that fills the blocks has been launched."""
        filled = None
        if self._device.type == "cuda":
            filled = torch.cuda.Event(blocking=True)
            filled.record()
        own = self._namespace
        runs = [Run(run.parent and own + run.parent, block_keys(own, run.keys), run.terms) for run in save.runs]
        self._saves.submit(save.number, Reserve(runs, self._block_bytes), save.blocks, filled)

    def take_finished_loads(self) -> dict[str, bool]:
        return self._loads.take_finished()

    def take_finished_saves(self) -> FinishedSaves | None:
        finished = self._saves.take_finished()
        return FinishedSaves(Counter(finished.keys())) if finished else None

    def close(self) -> None:
        self._loads.close()
        self._saves.close()
        self._attachment.close()
