"""Checks that the real model's server holds up under overload, and that it is shared fairly.

    python -m benchmarks.overload [--seconds N] [--only throughput | floods]

Throughput: the peak is the best rate with clients that each wait for their answer. Then requests
arrive at random at ten times that rate, with no retries. It must not fall by over 20%.

Floods: one API key floods the server, and another sends short texts, one at a time. Their median
time to the first token must be at most 3 times their time alone, plus 3 steps.

Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import tandem
from benchmarks.common.served import Served, serving
from tandem import Message
from tandem_core.model.checkpoint import DEFAULT_MODEL
from tests.support.messages import clip, scene

# Shorter than the defaults, so that the queues fill within seconds.
QUEUES = "--max-queued-requests=32", "--max-queued-tiles=8", "--kv-cache-gb=0.2"
WORDS = ["river", "stone", "market", "window", "garden", "engine", "winter", "letter"]
FLOODING_KEY, OTHER_KEY = "key-that-floods", "key-that-waits"
VIDEO_FRAMES = 32

Ask = Callable[[], Awaitable[object]]


def rate_of(times: list[float], since: float) -> float:
    """The rate between the first and last completion. A fixed window would jump with batches."""
    kept = [at for at in times if at >= since]
    return (len(kept) - 1) / (kept[-1] - kept[0])


async def cancel_after(seconds: float, tasks: list[asyncio.Task[None]], served: Served) -> None:
    await asyncio.sleep(seconds)
    for task in tasks:
        task.cancel()
    for outcome in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(outcome, Exception):
            raise outcome
    while served.held():
        await asyncio.sleep(0.2)


async def closed_loop(ask: Ask, clients: int, seconds: float, served: Served) -> float:
    done: list[float] = []

    async def client() -> None:
        while True:
            await ask()
            done.append(time.monotonic())

    started_at = time.monotonic()
    await cancel_after(seconds, [asyncio.create_task(client()) for _ in range(clients)], served)
    return rate_of(done, started_at + seconds / 5)


async def open_loop(ask: Ask, rate: float, seconds: float, served: Served) -> float:
    done: list[float] = []
    refusals: list[float] = []
    megabytes: list[float] = []
    retry_at = 0.0

    async def one() -> None:
        nonlocal retry_at
        sent_at = time.monotonic()
        try:
            await ask()
            done.append(time.monotonic())
        except tandem.Overloaded as error:
            refusals.append(time.monotonic() - sent_at)
            retry_at = max(retry_at, time.monotonic() + error.retry_after_s)

    rng, tasks = random.Random(0), []
    started_at = next_at = time.monotonic()
    while True:
        next_at += rng.expovariate(rate)
        if next_at >= started_at + seconds:
            break
        await asyncio.sleep(next_at - time.monotonic())
        tasks.append(asyncio.create_task(one()))
        if len(megabytes) < time.monotonic() - started_at:
            megabytes.append(served.megabytes())
    await cancel_after(0, tasks, served)
    # The gateway repeats a recent refusal without asking the decoder, whose queue is now empty.
    await asyncio.sleep(retry_at - time.monotonic())
    half, quantiles = len(megabytes) // 2, statistics.quantiles(refusals, n=100)
    print(
        f"  {len(tasks) / seconds:.1f} offered a second; {len(refusals)} refused, in "
        f"{1000 * quantiles[49]:.0f} ms (median) and {1000 * quantiles[98]:.0f} ms (99th "
        f"percentile); at most {max(megabytes[:half]):.0f} MB in the first half and "
        f"{max(megabytes[half:]):.0f} MB in the second"
    )
    return rate_of(done, started_at + seconds / 5)


async def measure(served: Served, seconds: float) -> bool:
    numbers, holds_up = itertools.count(), True
    async with tandem.AsyncClient(served.address) as client:

        def text() -> Awaitable[object]:
            words = random.Random(next(numbers)).choices(WORDS, k=40)
            return client.ask(" ".join(words), max_tokens=16, ignore_eos=True)

        def photo() -> Awaitable[object]:
            picture = scene(next(numbers))
            return client.ask("What is it?", picture, detail="low", max_tokens=16, ignore_eos=True)

        for ask, client_counts in ((text, (8, 32)), (photo, (4,))):
            print(f"{ask.__name__}:")
            before, clients = max(
                [
                    (await closed_loop(ask, clients, seconds, served), clients)
                    for clients in client_counts
                ]
            )
            flooded = await open_loop(ask, 10 * before, 1.5 * seconds, served)
            # Average the peak from before and after, because a shared machine's speed drifts.
            peak = (before + await closed_loop(ask, clients, seconds, served)) / 2
            print(
                f"  {peak:.2f} a second at the peak, {flooded:.2f} flooded: {flooded / peak:.2f}x"
            )
            holds_up &= flooded >= 0.8 * peak
    return holds_up


async def time_short_texts(client: tandem.AsyncClient, seconds: float) -> tuple[list[float], float]:
    """Returns each text's time to the first token, and the median time of a step."""
    first_tokens, steps, ends_at = [], [], time.monotonic() + seconds
    while (sent_at := time.monotonic()) < ends_at:
        prompt = " ".join(random.choices(WORDS, k=20))
        async with client.stream(prompt, max_tokens=5, ignore_eos=True) as stream:
            times = [time.monotonic() async for _ in stream]
        first_tokens.append(times[0] - sent_at)
        steps.append((times[-1] - times[0]) / 4)
        await asyncio.sleep(0.2)
    return first_tokens, statistics.median(steps)


async def keep_asking(ask: Ask) -> None:
    while True:
        try:
            await ask()
        except tandem.Overloaded as error:
            await asyncio.sleep(error.retry_after_s)


async def measure_floods(served: Served, seconds: float) -> bool:
    film, numbers, is_fair = clip(frames=VIDEO_FRAMES, size=(320, 240)), itertools.count(), True
    async with (
        tandem.AsyncClient(served.address, api_key=FLOODING_KEY) as flooding,
        tandem.AsyncClient(served.address, api_key=OTHER_KEY) as other,
    ):

        def story(n: int = 1) -> Awaitable[object]:
            return flooding.ask(f"Story {next(numbers)}", n=n, max_tokens=3000, ignore_eos=True)

        def video(salt: str = "") -> Awaitable[object]:
            """A new system prompt misses the prefix cache. A new salt misses every cache."""
            turns = [Message("system", f"Film {next(numbers)}"), Message("user", "Describe it.")]
            return flooding.ask(turns, film, num_frames=-1, cache_salt=salt, max_tokens=64)

        await video()
        alone = statistics.median((await time_short_texts(other, seconds / 6))[0])
        print(f"A short text's first token, alone: {1000 * alone:.0f} ms")
        floods: list[tuple[str, list[Ask], tandem.AsyncClient]] = [
            ("256 clients", [story] * 256, other),
            ("n=128", [partial(story, 128)], other),
            ("n=128, same key", [partial(story, 128)], flooding),
            # Half of them keep the tower busy. The others have embeddings, and go to the decoder.
            ("long videos", [video, lambda: video(str(next(numbers)))] * 20, other),
        ]
        for name, clients, waiting in floods:
            tasks = [asyncio.create_task(keep_asking(ask)) for ask in clients]
            await asyncio.sleep(seconds / 6)
            first_tokens, step = await time_short_texts(waiting, seconds)
            await cancel_after(0, tasks, served)
            median, target = statistics.median(first_tokens), 3 * alone + 3 * step
            print(
                f"  {name}: {1000 * median:.0f} ms (median of {len(first_tokens)}) and "
                f"{1000 * max(first_tokens):.0f} ms (longest); a step takes {1000 * step:.0f} ms, "
                f"so the target is {1000 * target:.0f} ms"
            )
            is_fair &= median <= target
    return is_fair


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="for each measurement")
    parser.add_argument("--only", choices=["throughput", "floods"])
    options, passed = parser.parse_args(), True
    keys = [f"--api-key={FLOODING_KEY},{OTHER_KEY}"]
    for name, part, flags in (("throughput", measure, QUEUES), ("floods", measure_floods, keys)):
        if options.only in (None, name):
            with serving(DEFAULT_MODEL, *flags, "--log-level=warning") as served:
                passed &= asyncio.run(part(served, options.seconds))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
