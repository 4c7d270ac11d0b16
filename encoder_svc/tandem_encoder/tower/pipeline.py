"""From recipes to embeddings: workers decode the next frames while the tower runs."""

import asyncio
import itertools
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass

import torch
from torch.nn.modules.module import register_module_forward_hook

from tandem_compute import embeddings
from tandem_core import contract
from tandem_core.errors import ContractViolation, naming
from tandem_core.runtime.health import Progress
from tandem_encoder.media.preprocessing import Pixels
from tandem_encoder.planning.planner import FRAMES_PER_BATCH, Planner
from tandem_encoder.storage.embedding_cache import Embedding, EmbeddingCache
from tandem_encoder.storage.leases import Recipe
from tandem_encoder.tower.runner import Runner
from tandem_encoder.tower.scheduling import FairOrder, PrioritySemaphore, Rank
from tandem_encoder.tower.stage_timer import Stage, Stages

_BATCHES_PER_FETCH = 2
# Bounds the pixels in memory, however many requests are waiting.
_BATCHES_IN_ALL = 8

InTower = Callable[[], AbstractAsyncContextManager[None]]
_Unit = tuple[Recipe, Pixels]


@dataclass(frozen=True, slots=True)
class _Fetch:
    rank: Rank
    stages: Stages
    in_tower: InTower

    @asynccontextmanager
    async def turn_at(self, turns: PrioritySemaphore) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            with self.stages.during("queue"):
                await held.enter_async_context(turns.take(self.rank))
            yield


class Pipeline:
    def __init__(self, planner: Planner, runner: Runner, store: EmbeddingCache) -> None:
        self.encoded_units = 0
        self.queued_tiles = 0
        self.busy_s = {"media_decode": 0.0, "tower": 0.0}
        self.order = FairOrder()
        self.progress = Progress("tower", lambda: bool(self._unfinished))
        self._planner = planner
        self._runner = runner
        self._store = store
        self._batch_slots = PrioritySemaphore(_BATCHES_IN_ALL)
        self._tower_turns = PrioritySemaphore(1)  # Taken for one call at a time.
        self._tower_thread = ThreadPoolExecutor(1, "tower")
        self._unfinished: set[Future[list[Embedding]]] = set()

    async def encode(
        self, recipes: Sequence[Recipe], stages: Stages, in_tower: InTower
    ) -> AsyncGenerator[Embedding, None]:
        """Yields in order, and notes in `stages` where the time goes."""
        batches = deque(_batches(recipes))
        started: deque[asyncio.Task[list[Embedding]]] = deque()
        left = deque(recipe.tiles for recipe in recipes)
        self.queued_tiles += sum(left)
        try:
            with self.order.ranked(sum(left)) as rank:
                fetch = _Fetch(rank, stages, in_tower)
                while batches or started:
                    while batches and len(started) < _BATCHES_PER_FETCH:
                        encoding = self._encode_batch(batches.popleft(), fetch)
                        started.append(asyncio.create_task(encoding))
                    for embedding in await started.popleft():
                        self.queued_tiles -= left.popleft()
                        yield embedding
        finally:
            self.queued_tiles -= sum(left)
            for task in started:
                task.cancel()
            await asyncio.gather(*started, return_exceptions=True)

    async def _encode_batch(self, batch: list[Recipe], fetch: _Fetch) -> list[Embedding]:
        async with fetch.turn_at(self._batch_slots):
            views = [recipe.view for recipe in batch]
            with self._busy("media_decode", fetch):
                rendered = await self._planner.pixels_of(batch[0].item, views)
            done: list[Embedding] = []
            for call in self._calls(list(zip(batch, rendered, strict=True))):
                done += await self._encode_call(call, fetch)
            return done

    @contextmanager
    def _busy(self, stage: Stage, fetch: _Fetch) -> Iterator[None]:
        started_at = time.perf_counter()
        try:
            with fetch.stages.during(stage):
                yield
        finally:
            self.busy_s[stage] += time.perf_counter() - started_at

    def _calls(self, units: list[_Unit]) -> Iterator[list[_Unit]]:
        """Runs of equal shapes, as long as the tower takes at once."""
        for (_, height, width, _), run in itertools.groupby(units, lambda unit: unit[1].shape):
            alike, most = list(run), self._runner.units_per_call((width, height))
            yield from (alike[first : first + most] for first in range(0, len(alike), most))

    async def _encode_call(self, units: list[_Unit], fetch: _Fetch) -> list[Embedding]:
        async with fetch.turn_at(self._tower_turns):
            if self._unfinished:
                # A cancelled request's call is still running, and this one is not to blame for it.
                await asyncio.wrap_future(self._tower_thread.submit(lambda: None))
            # Another request for the same media may have got here first.
            found = {r.key: stored for r, _ in units if (stored := self._store.get(r.key))}
            if missing := [unit for unit in units if unit[0].key not in found]:
                async with fetch.in_tower():
                    with self._busy("tower", fetch):
                        computed = await self._in_tower_thread(missing)
                for (recipe, _), embedding in zip(missing, computed, strict=True):
                    self.encoded_units += 1
                    self.order.note_done(recipe.tiles)
                    self._store.put(recipe.key, embedding)
                    found[recipe.key] = embedding
            return [found[recipe.key] for recipe, _ in units]

    async def _in_tower_thread(self, units: list[_Unit]) -> list[Embedding]:
        abandoned = threading.Event()
        running = self._tower_thread.submit(self._run_tower, units, abandoned)
        self._unfinished.add(running)
        running.add_done_callback(self._unfinished.discard)
        try:
            return await asyncio.wrap_future(running)
        finally:
            abandoned.set()

    def _run_tower(self, units: list[_Unit], abandoned: threading.Event) -> list[Embedding]:
        def after_module(*_: object) -> None:
            # One large picture can take minutes. That is no stall, nor worth finishing for nobody.
            self.progress.tick()
            if abandoned.is_set():
                raise CancelledError

        with register_module_forward_hook(after_module):
            results = self._runner([pixels for _, pixels in units])
        return [_checked(recipe, rows) for (recipe, _), rows in zip(units, results, strict=True)]


def _checked(recipe: Recipe, rows: torch.Tensor) -> Embedding:
    shape = embeddings.shape_of(rows)
    with naming(recipe.item.offered.name):
        contract.check_shape(shape, recipe.shape, by="the layout")
        if rows.dtype == torch.float16 and not rows.isfinite().all():
            raise ContractViolation(
                "The vision tower overflowed on it, since float16 holds nothing over 65,504. "
                "Serve this model with --dtype bfloat16, or float32 on a GPU without that. "
                "Another size of the picture (max_pixels) may pass."
            )
        embeddings.check_finite(rows)
    return Embedding(shape, embeddings.to_bytes(rows))


def _batches(recipes: Sequence[Recipe]) -> Iterator[list[Recipe]]:
    """Runs of one item's units. All of an image's tiles come from one frame, and stay together."""
    batch: list[Recipe] = []
    most = FRAMES_PER_BATCH // 2  # The tower waits for the first, while a second worker goes on.
    for recipe in recipes:
        frames = {frame for each in (*batch, recipe) for frame in each.view.frames}
        if batch and (recipe.item is not batch[0].item or len(frames) > most):
            yield batch
            batch, most = [], FRAMES_PER_BATCH
        batch.append(recipe)
    if batch:
        yield batch
