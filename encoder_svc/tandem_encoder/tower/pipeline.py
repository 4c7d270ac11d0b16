"""Computes embeddings. Media workers decode the next batch of frames while the tower runs."""

import asyncio
import itertools
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import torch
from torch.nn.modules.module import register_module_forward_hook

from tandem_compute import embeddings
from tandem_core import contract
from tandem_core.errors import ContractViolation, naming_media_item
from tandem_core.rpc import fetch_data
from tandem_core.runtime.health import Progress
from tandem_encoder.media.preprocessing import Pixels
from tandem_encoder.planning.planner import FRAMES_PER_BATCH, Planner
from tandem_encoder.storage.embedding_cache import Embedding, EmbeddingCache
from tandem_encoder.storage.leases import LeasedUnit
from tandem_encoder.tower.runner import Runner
from tandem_encoder.tower.scheduling import FairShare, Priority, PrioritySemaphore
from tandem_encoder.tower.stage_timer import StageTimer

_BATCHES_PER_WORKER = 4  # Bounds the pixels in memory, however many requests are waiting.

# Wraps each tower call. While it is entered, the tower runs no other request.
InTower = Callable[[], AbstractAsyncContextManager[None]]
_TowerInput = tuple[LeasedUnit, Pixels]


@dataclass(frozen=True, slots=True)
class _Fetch:
    priority: Priority
    timer: StageTimer
    in_tower: InTower

    @asynccontextmanager
    async def acquire(self, semaphore: PrioritySemaphore) -> AsyncIterator[None]:
        """Holds the semaphore, and records the wait for it as time in the queue."""
        async with AsyncExitStack() as held:
            with self.timer.during("queue"):
                await held.enter_async_context(semaphore.take(self.priority))
            yield


class Pipeline:
    def __init__(self, planner: Planner, runner: Runner, cache: EmbeddingCache) -> None:
        self.encoded_units = 0
        self.queued_tiles = 0
        self.busy_s = {"media_decode": 0.0, "tower": 0.0}  # Each Fetch's StageTimer adds to it.
        self.fair_share = FairShare()
        self.progress = Progress("tower", lambda: bool(self._running_calls))
        self._planner = planner
        self._runner = runner
        self._cache = cache
        # One video can keep all workers busy. A single worker must still decode ahead.
        self._read_ahead = max(2, planner.workers.count)
        self._batch_slots = PrioritySemaphore(_BATCHES_PER_WORKER * self._read_ahead)
        self._tower_lock = PrioritySemaphore(1)
        self._tower_thread = ThreadPoolExecutor(1, "tower")
        self._running_calls: set[Future[list[Embedding]]] = set()

    async def encode(
        self, units: Sequence[LeasedUnit], timer: StageTimer, in_tower: InTower
    ) -> AsyncGenerator[Embedding, None]:
        """Yields the embedding of each unit, in order."""
        batches = deque(_split_into_batches(units))
        started: deque[asyncio.Task[list[Embedding]]] = deque()
        tiles_left = deque(unit.tiles for unit in units)
        self.queued_tiles += sum(tiles_left)
        try:
            with self.fair_share.add_request(sum(tiles_left)) as priority:
                fetch = _Fetch(priority, timer, in_tower)
                while batches or started:
                    while batches and len(started) < self._read_ahead:
                        encoding = self._encode_batch(batches.popleft(), fetch)
                        started.append(asyncio.create_task(encoding))
                    for embedding in await started.popleft():
                        self.queued_tiles -= tiles_left.popleft()
                        yield embedding
        finally:
            self.queued_tiles -= sum(tiles_left)
            for task in started:
                task.cancel()
            await asyncio.gather(*started, return_exceptions=True)

    async def _encode_batch(self, batch: list[LeasedUnit], fetch: _Fetch) -> list[Embedding]:
        """Decodes the batch's frames in a media worker, then runs the tower on their pixels."""
        async with fetch.acquire(self._batch_slots):
            specs = [unit.pixel_spec for unit in batch]
            with fetch.timer.during("media_decode"):
                pixels = await self._planner.pixels_of(batch[0].item, specs)
            results: list[Embedding] = []
            for inputs in self._split_into_calls(list(zip(batch, pixels, strict=True))):
                results += await self._encode_call(inputs, fetch)
            return results

    def _split_into_calls(self, inputs: list[_TowerInput]) -> Iterator[list[_TowerInput]]:
        """A tower call takes consecutive units of one shape, up to the runner's limit."""
        for (_, height, width, _), group in itertools.groupby(inputs, lambda each: each[1].shape):
            same_shape, limit = list(group), self._runner.units_per_call((width, height))
            for first in range(0, len(same_shape), limit):
                yield same_shape[first : first + limit]

    async def _encode_call(self, inputs: list[_TowerInput], fetch: _Fetch) -> list[Embedding]:
        async with fetch.acquire(self._tower_lock):
            if self._running_calls:
                # A cancelled request's call is still running. Wait, so that this request is not
                # blamed if that call crashes the encoder.
                await asyncio.wrap_future(self._tower_thread.submit(lambda: None))
            # Another request may have encoded the same media while this one waited.
            found = {unit.key: hit for unit, _ in inputs if (hit := self._cache.get(unit.key))}
            missing = [(unit, pixels) for unit, pixels in inputs if unit.key not in found]
            if missing:
                async with fetch.in_tower():
                    with fetch.timer.during("tower"):
                        computed = await self._run_in_tower_thread(missing)
                for (unit, _), embedding in zip(missing, computed, strict=True):
                    self.encoded_units += 1
                    self.fair_share.record_encoded(unit.tiles)
                    self._cache.put(unit.key, embedding)
                    found[unit.key] = embedding
            return [found[unit.key] for unit, _ in inputs]

    async def _run_in_tower_thread(self, inputs: list[_TowerInput]) -> list[Embedding]:
        cancelled = threading.Event()
        call = self._tower_thread.submit(self._run_tower, inputs, cancelled)
        self._running_calls.add(call)
        call.add_done_callback(self._running_calls.discard)
        try:
            return await asyncio.wrap_future(call)
        finally:
            cancelled.set()

    def _run_tower(self, inputs: list[_TowerInput], cancelled: threading.Event) -> list[Embedding]:
        # One large image can take minutes. This hook shows the watchdog that the tower has not
        # stalled, and stops the call if its request is cancelled.
        def after_module(*_: object) -> None:
            self.progress.tick()
            if cancelled.is_set():
                raise CancelledError

        with register_module_forward_hook(after_module):
            results = self._runner([pixels for _, pixels in inputs])
        return [_to_embedding(unit, rows) for (unit, _), rows in zip(inputs, results, strict=True)]


def _to_embedding(unit: LeasedUnit, rows: torch.Tensor) -> Embedding:
    """Checks that the tower's output has the planned shape and only finite values."""
    shape = embeddings.shape_of(rows)
    with naming_media_item(unit.item.name):
        contract.check_shape(shape, unit.shape, by="the layout")
        if rows.dtype == torch.float16 and not embeddings.is_finite(rows):
            raise ContractViolation(
                "The vision tower overflowed on it, since float16 holds nothing over 65,504. "
                "Serve this model with --dtype bfloat16, or float32 on a GPU without that. "
                "Another size of the picture (max_pixels) may pass."
            )
        embeddings.check_finite(rows)
    return Embedding(shape, fetch_data.serialize(embeddings.as_bytes(rows)))


def _split_into_batches(units: Sequence[LeasedUnit]) -> Iterator[list[LeasedUnit]]:
    """A batch is consecutive units of one item. An image's tiles share a frame, and so a batch."""
    batch: list[LeasedUnit] = []
    max_frames = FRAMES_PER_BATCH // 2  # The first batch is smaller, so the tower starts sooner.
    for unit in units:
        frames = {frame for each in (*batch, unit) for frame in each.pixel_spec.frames}
        if batch and (unit.item is not batch[0].item or len(frames) > max_frames):
            yield batch
            batch, max_frames = [], FRAMES_PER_BATCH
        batch.append(unit)
    if batch:
        yield batch
