"""From recipes to embeddings: workers decode the next frames while the tower runs."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

import torch
from torch.nn.modules.module import register_module_forward_hook

from tandem_compute import embeddings
from tandem_core import contract
from tandem_core.errors import naming
from tandem_core.v1.encoder_pb2 import FetchSummary
from tandem_core.vitals import Progress
from tandem_encoder.families.base import Tower
from tandem_encoder.leases import Recipe
from tandem_encoder.planning import FRAMES_PER_BATCH, Planner
from tandem_encoder.store import Embedding, EmbeddingStore
from tandem_encoder.turns import FairOrder, Rank, Turns
from tandem_encoder.views import Pixels

_BATCHES_PER_FETCH = 2
# Bounds the pixels in memory, however many requests are waiting.
_BATCHES_IN_ALL = 8

InTower = Callable[[], AbstractAsyncContextManager[None]]


@dataclass(frozen=True, slots=True)
class _Fetch:
    rank: Rank
    spent: FetchSummary
    in_tower: InTower


class Pipeline:
    def __init__(
        self, planner: Planner, tower: Tower, dtype: torch.dtype, store: EmbeddingStore
    ) -> None:
        self.encoded_units = 0
        self.order = FairOrder()
        self.progress = Progress("tower", lambda: bool(self._unfinished))
        # Every module that ends is progress, so that a slow tower is not taken for a stalled one.
        register_module_forward_hook(lambda *_: self.progress.tick())
        self._planner = planner
        self._tower = tower
        self._dtype = dtype
        self._store = store
        self._batch_slots = Turns(_BATCHES_IN_ALL)
        self._tower_turns = Turns(1)  # Taken for one unit at a time.
        self._tower_thread = ThreadPoolExecutor(1, "tower")
        self._unfinished: set[Future[Embedding]] = set()

    async def encode(
        self, recipes: Sequence[Recipe], spent: FetchSummary, in_tower: InTower
    ) -> AsyncGenerator[Embedding, None]:
        """Yields in order, and adds the time that it takes to `spent`."""
        batches = deque(_batches(recipes))
        started: deque[asyncio.Task[list[Embedding]]] = deque()
        try:
            with self.order.ranked(len(recipes)) as rank:
                fetch = _Fetch(rank, spent, in_tower)
                while batches or started:
                    while batches and len(started) < _BATCHES_PER_FETCH:
                        encoding = self._encode_batch(batches.popleft(), fetch)
                        started.append(asyncio.create_task(encoding))
                    for embedding in await started.popleft():
                        yield embedding
        finally:
            for task in started:
                task.cancel()
            await asyncio.gather(*started, return_exceptions=True)

    async def _encode_batch(self, batch: list[Recipe], fetch: _Fetch) -> list[Embedding]:
        async with self._batch_slots.take(fetch.rank):
            started_at = time.perf_counter()
            views = [recipe.view for recipe in batch]
            rendered = await self._planner.pixels_of(batch[0].item, views)
            fetch.spent.media_decode_s += time.perf_counter() - started_at
            return [
                await self._encode_unit(recipe, pixels, fetch)
                for recipe, pixels in zip(batch, rendered, strict=True)
            ]

    async def _encode_unit(self, recipe: Recipe, pixels: Pixels, fetch: _Fetch) -> Embedding:
        async with self._tower_turns.take(fetch.rank):
            if self._unfinished:
                # A cancelled request's unit is still running, and this one is not to blame for it.
                await asyncio.wrap_future(self._tower_thread.submit(lambda: None))
            # Another request for the same media may have got here first.
            if stored := self._store.get(recipe.key):
                return stored
            async with fetch.in_tower():
                started_at = time.perf_counter()
                running = self._tower_thread.submit(self._run_tower, recipe, pixels)
                self._unfinished.add(running)
                running.add_done_callback(self._unfinished.discard)
                embedding = await asyncio.wrap_future(running)
                fetch.spent.tower_s += time.perf_counter() - started_at
            self.encoded_units += 1
            self.order.note_unit()
            self._store.put(recipe.key, embedding)
            return embedding

    def _run_tower(self, recipe: Recipe, pixels: Pixels) -> Embedding:
        rows = self._tower([pixels])[0].to(self._dtype)
        shape = embeddings.shape_of(rows)
        with naming(recipe.item.offered.name):
            contract.check_shape(shape, recipe.shape, by="the layout")
            embeddings.check_finite(rows)
        return Embedding(shape, embeddings.to_bytes(rows))


def _batches(recipes: Sequence[Recipe]) -> Iterator[list[Recipe]]:
    """Runs of one item's units. All of an image's tiles come from one frame, and stay together."""
    batch: list[Recipe] = []
    for recipe in recipes:
        frames = {frame for each in (*batch, recipe) for frame in each.view.frames}
        if batch and (recipe.item is not batch[0].item or len(frames) > FRAMES_PER_BATCH):
            yield batch
            batch = []
        batch.append(recipe)
    if batch:
        yield batch
