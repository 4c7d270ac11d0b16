"""Computes embeddings. Media workers decode the next batch of frames while the tower runs."""

import asyncio
import itertools
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.nn.modules.module import register_module_forward_hook

from tandem_compute import embeddings
from tandem_core import contract
from tandem_core.errors import ContractViolation, naming_media_item
from tandem_core.rpc import fetch_data
from tandem_core.runtime.fairness import FairSemaphore
from tandem_core.runtime.health import Progress
from tandem_encoder.media.preprocessing import FRAMES_PER_BATCH
from tandem_encoder.planning.planner import Planner
from tandem_encoder.storage.embedding_cache import Embedding, EmbeddingCache
from tandem_encoder.storage.leases import LeasedUnit
from tandem_encoder.tower.batching import Batcher, TowerInput
from tandem_encoder.tower.runner import Runner
from tandem_encoder.tower.scheduling import FairShare, Priority
from tandem_encoder.tower.stage_timer import StageTimer

_BATCHES_PER_WORKER = 4  # Bounds the pixels in memory, however many requests are waiting.

# Wraps each tower call that has units of the request.
InTower = Callable[[], AbstractAsyncContextManager[None]]
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _Fetch:
    priority: Priority
    timer: StageTimer
    in_tower: InTower
    is_suspect: bool

    @asynccontextmanager
    async def acquire(self, resource: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
        """Holds the resource, and records the wait for it as time in the queue."""
        async with AsyncExitStack() as held:
            with self.timer.during("queue"):
                value = await held.enter_async_context(resource)
            yield value


class Pipeline:
    def __init__(self, planner: Planner, runner: Runner, cache: EmbeddingCache) -> None:
        self.encoded_units = 0
        self.queued_tiles = 0
        self.busy_s = {"media_decode": 0.0, "tower": 0.0}
        self.fair_share = FairShare()
        self.progress = Progress("tower", lambda: bool(self._running_calls))
        self._planner = planner
        self._runner = runner
        self._cache = cache
        # One video can keep all workers busy. A single worker must still decode ahead.
        self._read_ahead = max(2, planner.workers.count)
        self._batch_slots = FairSemaphore(_BATCHES_PER_WORKER * self._read_ahead, self._read_ahead)
        self._batcher = Batcher(self._start_tower, runner.pixels_per_call, runner.concurrent_calls)
        self._tower_threads = ThreadPoolExecutor(runner.concurrent_calls, "tower")
        self._running_calls = 0
        self._busy_until = 0.0

    async def encode(
        self,
        units: Sequence[LeasedUnit],
        timer: StageTimer,
        in_tower: InTower,
        *,
        is_suspect: bool = False,
    ) -> AsyncGenerator[Embedding, None]:
        """Yields the embedding of each unit, in order."""
        batches = deque(_split_into_batches(units))
        started: deque[asyncio.Task[list[Embedding]]] = deque()
        tiles_left = deque(unit.tiles for unit in units)
        self.queued_tiles += sum(tiles_left)
        try:
            with self.fair_share.add_request(sum(tiles_left)) as priority:
                fetch = _Fetch(priority, timer, in_tower, is_suspect)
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
        async with fetch.acquire(self._batch_slots.take(fetch.priority)):
            if chain := batch[0].chain:
                # The whole chain runs, even if only some of its units are not cached.
                with fetch.timer.during("media_decode"):
                    cells = await self._planner.cells_of(batch[0].item, chain)
                inputs = [(unit, cells) for unit in batch]
                return await self._encode_job(inputs, fetch, runs_alone=fetch.is_suspect)
            specs = [unit.pixel_spec for unit in batch]
            with fetch.timer.during("media_decode"):
                pixels = await self._planner.pixels_of(batch[0].item, specs)
            results: list[Embedding] = []
            for inputs in self._split_into_jobs(list(zip(batch, pixels, strict=True))):
                results += await self._encode_job(inputs, fetch, runs_alone=fetch.is_suspect)
            return results

    def _split_into_jobs(self, inputs: list[TowerInput]) -> Iterator[list[TowerInput]]:
        """A job is consecutive units of one shape, as many as fit in one tower call."""
        for (_, height, width, _), group in itertools.groupby(inputs, lambda each: each[1].shape):
            same_shape, limit = list(group), self._runner.units_per_call((width, height))
            for first in range(0, len(same_shape), limit):
                yield same_shape[first : first + limit]

    async def _encode_job(
        self, inputs: list[TowerInput], fetch: _Fetch, *, runs_alone: bool
    ) -> list[Embedding]:
        place = self._batcher.join_call(inputs, fetch.priority, runs_alone=runs_alone)
        async with fetch.acquire(place) as job:
            # Another request may have encoded the same media while this one waited.
            found = {unit.key: hit for unit, _ in inputs if (hit := self._cache.get(unit.key))}
            missing = [(unit, pixels) for unit, pixels in inputs if unit.key not in found]
            computed: list[Embedding] | None = []
            if missing:
                async with fetch.in_tower():
                    with fetch.timer.during("tower"):
                        computed = await job.run(missing)
            if computed is not None:
                for (unit, _), embedding in zip(missing, computed, strict=True):
                    self.encoded_units += 1
                    self.fair_share.record_encoded(unit.tiles)
                    self._cache.put(unit.key, embedding)
                    found[unit.key] = embedding
                return [found[unit.key] for unit, _ in inputs]
        # A shared call failed. Only the request that fails alone too gets an error.
        return await self._encode_job(inputs, fetch, runs_alone=True)

    def _start_tower(
        self, inputs: list[TowerInput], cancelled: threading.Event
    ) -> asyncio.Future[list[Embedding]]:
        started_at = time.perf_counter()

        def count_end(_: object) -> None:
            self._running_calls -= 1
            # Calls overlap on a GPU, and the time that they share counts once.
            start, self._busy_until = max(started_at, self._busy_until), time.perf_counter()
            self.busy_s["tower"] += self._busy_until - start

        call = asyncio.wrap_future(self._tower_threads.submit(self._run_tower, inputs, cancelled))
        self._running_calls += 1
        call.add_done_callback(count_end)
        return call

    def _run_tower(self, inputs: list[TowerInput], cancelled: threading.Event) -> list[Embedding]:
        thread = threading.get_ident()

        # One large image can take minutes. This hook shows the watchdog that the tower has not
        # stalled, and stops the call if its requests are cancelled.
        def after_module(*_: object) -> None:
            self.progress.tick()
            # The hook is global, so it also runs in the thread of an overlapping call.
            if cancelled.is_set() and threading.get_ident() == thread:
                raise CancelledError

        with register_module_forward_hook(after_module):
            results = list(self._rows_of(inputs))
        return [_to_embedding(unit, rows) for (unit, _), rows in zip(inputs, results, strict=True)]

    def _rows_of(self, inputs: list[TowerInput]) -> Iterator[torch.Tensor]:
        for chain, group in itertools.groupby(inputs, lambda each: each[0].chain):
            units, pixels = zip(*group, strict=True)
            if chain:
                outputs = self._runner.run_chain(pixels[0], chain)
                by_spec = dict(zip(chain.specs, outputs, strict=True))
                yield from (by_spec[unit.pixel_spec] for unit in units)
            else:
                yield from self._runner(pixels)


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
    """A batch is consecutive units of one item. A chain is one batch, as are an image's tiles."""
    batch: list[LeasedUnit] = []
    max_frames = FRAMES_PER_BATCH // 2  # The first batch is smaller, so the tower starts sooner.
    for unit in units:
        frames = {frame for each in (*batch, unit) for frame in each.pixel_spec.frames}
        is_full = len(frames) > max_frames and not unit.chain
        if batch and (unit.item is not batch[0].item or unit.chain != batch[0].chain or is_full):
            yield batch
            batch, max_frames = [], FRAMES_PER_BATCH
        batch.append(unit)
    if batch:
        yield batch
