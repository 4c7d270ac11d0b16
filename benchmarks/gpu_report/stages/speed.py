"""Times requests through the gateway, and compares each with its floor on this GPU."""

import asyncio
import statistics
import time

import torch

from benchmarks.common.served import Served
from benchmarks.gpu_report import plan
from benchmarks.gpu_report.drivers import server
from benchmarks.gpu_report.job import Run
from benchmarks.gpu_report.measuring import floors, speed_table, timing
from benchmarks.gpu_report.measuring.speed_table import PREFILL, TITLE, TOWER
from benchmarks.gpu_report.report import MISSED
from tandem import AsyncClient, Client
from tandem_compute.loading.weights import Weights
from tandem_core.contract import BLOCK_TOKENS
from tandem_core.model.checkpoint import Checkpoint


def main(run: Run) -> None:
    rates = timing.measure_rates(run)
    torch.cuda.empty_cache()
    measured = {"GB/s": rates.bytes_per_s / 1e9, "TFLOP/s": rates.operations_per_s / 1e12}
    run.timed_row("The GPU's rates", f"Before {run.model}", measured)
    costs = floors.Costs.of(Weights(Checkpoint(run.checkpoint), run.sizes.dtype))

    def record(name: str, seconds: float, work: floors.Work, goal: float, **more: float) -> None:
        floor_s = work.floor_s(rates)
        cells = {"Tandem, ms": 1e3 * seconds, "Floor, ms": 1e3 * floor_s}
        cells |= {"Times the floor": seconds / floor_s, "Goal": goal}
        cells["Result"] = "met" if seconds <= goal * floor_s else MISSED
        run.timed_row(TITLE, name, cells | more)

    is_awq = run.model == plan.DENSE_AWQ
    batches = [1] if is_awq else run.sizes.timed_batches
    flags = [f"--max-num-seqs={max(batches)}", f"--max-queued-tokens={2**30}"]
    flags.append(f"--max-queued-requests={2 * max(batches)}")
    if run.options.is_deterministic:
        flags.append("--deterministic")
    started_at = time.perf_counter()
    with server.served(run, *flags) as (served, client):
        run.timed_row("Start", run.model, {"Ready in, s": time.perf_counter() - started_at})
        prompt = server.prompt_of(client, run.sizes.context)
        if not is_awq:
            with run.part(PREFILL):
                seconds, tokens = _prefill(run, client, prompt)
                record(PREFILL, seconds, costs.prefill(tokens), floors.PREFILL_GOAL, Tokens=tokens)
            with run.part(TOWER):
                seconds, tokens = _tower(run, client)
                record(TOWER, seconds, costs.tower(tokens), floors.TOWER_GOAL, Tokens=tokens)
        for batch in batches:
            name = speed_table.decode(batch) + (", AWQ" if is_awq else "")
            with run.part(name):
                seconds, own_s, context = asyncio.run(_decode(run, served, prompt, batch))
                goal = floors.AWQ_DECODE_GOAL if is_awq else floors.DECODE_GOAL
                more = {"Tokens": context, "In the decoder, ms": 1e3 * own_s}
                record(name, seconds, costs.decode(batch, context), goal, **more)


def _prefill(run: Run, client: Client, prompt: str) -> tuple[float, int]:
    salts = (f"prefill {number}" for number in range(1 + run.sizes.repeats))
    _, *answers = (client.ask(prompt, max_tokens=1, cache_salt=salt) for salt in salts)
    seconds = statistics.median(answer.timings["prefill_s"] for answer in answers)
    return seconds, answers[0].usage.prompt_tokens


def _tower(run: Run, client: Client) -> tuple[float, int]:
    photos = (server.draw_photo(run, seed) for seed in range(1 + run.sizes.repeats))
    _, *answers = (client.ask("?", photo, max_tokens=1) for photo in photos)
    seconds = statistics.median(answer.timings["tower_s"] for answer in answers)
    return seconds, answers[0].usage.image_tokens


async def _decode(run: Run, served: Served, prompt: str, batch: int) -> tuple[float, float, int]:
    """Returns the step time that clients see, the decoder's own step time, and the mean context.

    The two times differ if the gateway cannot keep up with the decoder.
    """
    [decoder] = served.replicas("decoder")
    server.wait_until(lambda: not server.decoder_state(decoder).open_requests)
    received, arrival = [0] * batch, asyncio.Event()

    async def read(client: AsyncClient, number: int) -> None:
        # Each has a salt of its own, so that no two share a block of the cache.
        options = {"ignore_eos": True, "temperature": 0, "cache_salt": f"{number} of {batch}"}
        async with client.stream(prompt, **options) as stream:
            async for delta in stream:
                received[number] += len(delta.token_ids)
                arrival.set()
        raise RuntimeError("An answer ended before the timing did.")

    async def reading_after(condition):
        while not condition():
            await arrival.wait()
            arrival.clear()
        now, tokens = time.perf_counter(), sum(received)
        state = await asyncio.to_thread(server.decoder_state, decoder)
        return now, tokens, time.perf_counter(), state

    async with AsyncClient(served.address) as client, asyncio.TaskGroup() as group:
        readers = [group.create_task(read(client, number)) for number in range(batch)]
        # It starts after each answer's second token, because the first includes the prefill.
        began_at, first_count, asked_at, first = await reading_after(lambda: min(received) > 1)
        # Steps at batch 1 are short, so a stable time needs more of them.
        wanted = run.sizes.timed_steps * (batch if batch > 1 else run.sizes.repeats)
        ended_at, last_count, answered_at, last = await reading_after(
            lambda: sum(received) >= first_count + wanted
        )
        for reader in readers:
            reader.cancel()
    if last.preemptions:
        raise RuntimeError("The KV cache was too small, and requests were preempted.")
    generated = max(1, last.generated_tokens - first.generated_tokens)
    context = (first.used_blocks + last.used_blocks) * BLOCK_TOKENS // (2 * batch)
    seen_s = (ended_at - began_at) * batch / (last_count - first_count)
    return seen_s, (answered_at - asked_at) * batch / generated, context
