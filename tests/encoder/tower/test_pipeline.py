"""Tower calls: batching several units as on a GPU, and stopping a cancelled call."""

import asyncio
import pickle
import threading
from contextlib import asynccontextmanager, nullcontext

import torch
from torch import nn

from tandem_core import contract
from tandem_core.api.media_options import from_names
from tandem_core.rpc import fetch_data
from tandem_core.v1.encoder_pb2 import OfferedItem
from tandem_encoder.families.registry import family_of
from tandem_encoder.media.types import MediaLimits
from tandem_encoder.media.workers import WorkerPool
from tandem_encoder.planning.planner import Planner
from tandem_encoder.planning.resolution import MediaTokenLimit
from tandem_encoder.storage.embedding_cache import EmbeddingCache
from tandem_encoder.storage.leases import LeasedUnit
from tandem_encoder.tower.pipeline import Pipeline
from tandem_encoder.tower.stage_timer import StageTimer
from tests.encoder.towers import error, load
from tests.support.media.drawing import encoded, film
from tests.support.messages import clip, scene
from tests.support.tiers.cluster import PATIENCE_S
from tests.support.tiers.inner_calls import source_of


@asynccontextmanager
async def planned(checkpoint, folder, *files, **options):
    async with WorkerPool(1, PATIENCE_S) as workers:
        planner, units = Planner(family_of(checkpoint), workers, MediaLimits()), []
        for number, data in enumerate(files):
            (path := folder / str(number)).write_bytes(data)
            video_options = from_names({"num_frames": 14} | options)
            offered = OfferedItem(source=source_of(data), video_options=video_options)
            [[item]] = await planner.plan([(offered, path)], MediaTokenLimit())
            layout = planner.layout_message([item], b"", contract.DTYPES["float32"])
            spans = contract.spans_of(layout)
            units += [
                LeasedUnit((b"", span.handle), unit.pixel_spec, span.shape, item, None, unit.chain)
                for unit, span in zip(item.layout.units, spans, strict=True)
            ]
        yield planner, units


async def encode(pipeline, units):
    timer = StageTimer(pipeline.busy_s)
    embeddings = [each async for each in pipeline.encode(units, timer, nullcontext)]
    data = [fetch_data.parse(message) for each in embeddings for message in each.messages]
    return torch.frombuffer(bytearray(b"".join(data)), dtype=torch.float32)


def test_equal_units_share_a_bounded_call_and_stored_ones_are_left_out(written, tmp_path):
    checkpoint, calls = written("qwen3_vl"), []
    runner = load(checkpoint)
    tower = runner._tower
    runner._tower = lambda pixels: calls.append(len(pixels)) or tower(pixels)

    async def scenario():
        async with planned(checkpoint, tmp_path, clip(), encoded(scene(), "PNG")) as found:
            planner, units = found
            alone = await encode(Pipeline(planner, runner, EmbeddingCache(10**9)), units)
            assert calls == [1] * 8

            runner.pixels_per_call = 3 * 96 * 64
            pipeline = Pipeline(planner, runner, EmbeddingCache(10**9))
            await encode(pipeline, units[1:2])
            calls.clear()
            assert error(await encode(pipeline, units), alone) < 1e-5
            # Two pairs are decoded, of which one is stored; then four; then one; then the image.
            assert sorted(calls) == [1, 1, 1, 1, 3] and pipeline.encoded_units == 8
            assert min(pipeline.busy_s.values()) > 0

    asyncio.run(scenario())


def test_a_chain_of_frame_pairs_runs_once_and_has_the_same_bits_in_a_shared_call(written, tmp_path):
    checkpoint, pictures = written("qwen2_5_vl"), [scene(0, (224, 168)) for _ in range(7)]
    for picture in pictures[3:]:  # From the second frame of the second pair.
        picture.paste("black", (0, 0, 20, 20))
    files = film(pictures, options={"qp": "0"}), encoded(scene(), "PNG")
    runner, calls = load(checkpoint), []
    run_chain = runner.run_chain
    runner.run_chain = lambda cells, chain: calls.append(chain) or run_chain(cells, chain)

    async def scenario():
        async with planned(checkpoint, tmp_path, *files, reuse_still=True) as (planner, units):
            first, second, third, still, image = units
            assert still.key == third.key and len(first.chain.specs) == 3
            units = first, second, third, image
            alone = await encode(Pipeline(planner, runner, EmbeddingCache(10**9)), units)
            assert calls == [first.chain]

            runner.pixels_per_call = 10**7
            pipeline = Pipeline(planner, runner, EmbeddingCache(10**9))
            async with pipeline._batcher.join_call([], (0, 0), runs_alone=True):
                tasks = [asyncio.create_task(encode(pipeline, [unit])) for unit in units]
                async with asyncio.timeout(PATIENCE_S):
                    while len(pipeline._batcher._waiting) < len(units):
                        await asyncio.sleep(0.01)
            assert torch.equal(torch.cat(await asyncio.gather(*tasks)), alone) and len(calls) < 4

    asyncio.run(scenario())


def test_a_call_to_a_media_worker_does_not_grow_with_the_clip(written, tmp_path):
    async def bytes_sent(frames):
        async with planned(written("qwen2_vl"), tmp_path, film(frames), num_frames=-1) as found:
            planner, [first, *_] = found
            planner.workers.run = lambda *call: asyncio.sleep(0, len(pickle.dumps(call)))
            return await planner.pixels_of(first.item, [first.pixel_spec])

    assert asyncio.run(bytes_sent(100)) < 1.1 * asyncio.run(bytes_sent(20))


def test_a_cancelled_call_ends_at_its_next_module_and_spoils_no_other(written, tmp_path):
    checkpoint, entered, outcomes = written("qwen2_vl"), threading.Event(), []
    runner = load(checkpoint)
    tower = runner._tower

    def endless_once(pixels):
        runner._tower = tower
        entered.set()
        for _ in range(PATIENCE_S * 100):
            nn.Identity()(pixels)
            threading.Event().wait(0.01)
        outcomes.append("finished")

    async def scenario():
        async with planned(checkpoint, tmp_path, encoded(scene(), "PNG")) as (planner, units):
            wanted = await encode(Pipeline(planner, runner, EmbeddingCache(10**9)), units)
            runner._tower = endless_once
            pipeline = Pipeline(planner, runner, EmbeddingCache(10**9))
            first = asyncio.create_task(encode(pipeline, units))
            await asyncio.to_thread(entered.wait, PATIENCE_S)
            first.cancel()
            assert torch.equal(await encode(pipeline, units), wanted)
            assert not outcomes and pipeline.encoded_units == 1

    asyncio.run(scenario())
