"""Checks that throughput holds when the real model gets ten times the load that it can serve.

    python -m benchmarks.overload [--seconds N]

The peak is the best throughput with clients that each wait for their answer. Then requests arrive
at random at ten times that rate, with no retries. Exits with 1 if throughput falls by over 20%.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import time
from collections.abc import Awaitable, Callable

import tandem
from benchmarks.common.served import Served, serving
from tandem_core.model.checkpoint import DEFAULT_MODEL
from tests.support.messages import scene

# Shorter than the defaults, so that the queues fill within seconds.
QUEUES = "--max-queued-requests=32", "--max-queued-tiles=8", "--kv-cache-gb=0.2"
WORDS = ["river", "stone", "market", "window", "garden", "engine", "winter", "letter"]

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

    async def one() -> None:
        sent_at = time.monotonic()
        try:
            await ask()
            done.append(time.monotonic())
        except tandem.Overloaded:
            refusals.append(time.monotonic() - sent_at)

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="for each measurement")
    seconds = parser.parse_args().seconds
    with serving(DEFAULT_MODEL, *QUEUES, "--log-level=warning") as served:
        holds_up = asyncio.run(measure(served, seconds))
    sys.exit(not holds_up)


if __name__ == "__main__":
    main()
