"""Measures Tandem's overheads outside the model: start-up, gRPC, the gateway and scheduling."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import grpc
import httpx

from benchmarks.common.bare_engine import BareEngine, scheduling_s
from benchmarks.common.chats import GREEDY, about_photo, user
from benchmarks.common.machine import machine
from benchmarks.common.served import Served, address_of, serving
from tandem.bench.targets.http_sender import HttpSender
from tandem_core.model.checkpoint import DEFAULT_MODEL, Checkpoint
from tandem_core.v1.decoder_pb2 import GenerateRequest, PromptSegment, TokenRun
from tandem_core.v1.decoder_pb2_grpc import DecoderStub
from tandem_core.v1.sampling_pb2 import Sampling

PARTS = ("scheduling", "start", "gateway", "token", "photo")
# This prompt is shorter than a KV block, so it is never cached. Its prefill adds little noise.
GREETING = [user("Hi")]
ANSWER_TOKENS = 128
PAIRS = {"gateway": 100, "token": 8}  # For each round.
QUIET = "--log-level=warning"

Timer = Callable[[], Awaitable[float]]


def scheduling(rounds: int) -> None:
    print("A step's schedule, plan and commit, the best of the rounds:")
    for count in (1, 4, 16, 64, 256):
        step_us = 1e6 * min(scheduling_s(count) for _ in range(rounds))
        print(f"  {count:3} sequences: {step_us:7.1f} us, or {step_us / count:5.1f} for each")


def start(model: Path, rounds: int) -> None:
    seconds = []
    for _ in range(rounds):
        started = time.perf_counter()
        with serving(model, QUIET):
            seconds.append(time.perf_counter() - started)
    print(
        f"`tandem serve` is ready after {statistics.median(seconds):.1f} s "
        f"({min(seconds):.1f} to {max(seconds):.1f})"
    )


async def gateway(served: Served, sender: HttpSender, pairs: int) -> None:
    request = GenerateRequest(
        prompt=[PromptSegment(tokens=TokenRun(token_ids=greeting_tokens(served)))],
        sampling=Sampling(temperature=0, repetition_penalty=1, max_tokens=1),
    )

    async def over_http() -> float:
        return (await sender.send(GREETING, 1, GREEDY)).first_token_s

    async def direct() -> float:
        started = time.perf_counter()
        [seconds] = [time.perf_counter() - started async for _ in decoder.Generate(request)]
        return seconds

    async with grpc.aio.insecure_channel(address_of(served.replicas("decoder")[0])) as channel:
        decoder = DecoderStub(channel)
        title = "A text's first token, over HTTP against the decoder's Generate"
        await compare(title, over_http, direct, pairs)


async def token(served: Served, sender: HttpSender, model: Path, pairs: int) -> None:
    engine, prompt = BareEngine(model), greeting_tokens(served)
    options = {"messages": GREETING, "max_tokens": ANSWER_TOKENS, **GREEDY}
    [expected] = post(served, "/v1/chat/completions", options)["choices"]

    async def over_http() -> float:
        return (await sender.send(GREETING, ANSWER_TOKENS, GREEDY)).per_token_s

    async def bare() -> float:
        answer, per_token_s = engine.generate(prompt, ANSWER_TOKENS)
        assert answer == expected["token_ids"]
        return per_token_s

    await compare("Each later token, over HTTP against a bare loop", over_http, bare, pairs)


async def photo(sender: HttpSender, rounds: int) -> None:
    """Uses the server's own timings, because the noise between two runs exceeds the overhead."""
    await sender.send(about_photo(detail="low"), 1, GREEDY)
    for _ in range(rounds):
        reply = await sender.send(about_photo(), 1, GREEDY)
        whole_s, stages = reply.first_token_s, reply.timings
        beside_model_s = whole_s - stages["tower_s"] - stages["prefill_s"]
        rest_s = beside_model_s - stages["media_decode_s"]
        print(
            f"A photo's first token takes {whole_s:.2f} s. Outside the tower and the decoder's "
            f"steps: {beside_model_s:.3f} s ({beside_model_s / whole_s:.2%}). Outside decoding "
            f"and resizing too, if those overlap nothing: {rest_s:.3f} s ({rest_s / whole_s:.2%})"
        )


async def compare(title: str, whole: Timer, part: Timer, pairs: int) -> None:
    """Times both in alternating order. The first pair is a warm-up."""
    seconds: dict[Timer, list[float]] = {whole: [], part: []}
    for pair in range(pairs + 1):
        for timer in (whole, part) if pair % 2 else (part, whole):
            await asyncio.sleep(0.02)  # Let the previous call's threads stop spinning.
            seconds[timer].append(await timer())
    wholes, parts = ([1e3 * each for each in seconds[timer][1:]] for timer in (whole, part))
    low, median, high = statistics.quantiles(a - b for a, b in zip(wholes, parts, strict=True))
    print(
        f"{title}: {statistics.median(wholes):.2f} ms against {statistics.median(parts):.2f}. "
        f"The median difference in {pairs} pairs is {median:.2f} ms (quartiles {low:.2f} and "
        f"{high:.2f})"
    )


def greeting_tokens(served: Served) -> list[int]:
    return post(served, "/tokenize", {"messages": GREETING})["tokens"]


def post(served: Served, path: str, body: dict) -> dict:
    response = httpx.post(served.url + path, json=body, timeout=60, trust_env=False)
    return response.raise_for_status().json()


async def through_a_server(model: Path, parts: list[str], rounds: int) -> None:
    with serving(model, QUIET) as served:
        async with HttpSender(served.url) as sender:
            if "gateway" in parts:
                await gateway(served, sender, rounds * PAIRS["gateway"])
            if "token" in parts:
                await token(served, sender, model, rounds * PAIRS["token"])
            if "photo" in parts:
                await photo(sender, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default=",".join(PARTS), help="of %(default)s")
    arguments = parser.parse_args()
    parts, rounds = arguments.only.split(","), arguments.rounds
    if not set(parts) <= set(PARTS) or rounds < 1:
        parser.error(f"--only takes {', '.join(PARTS)}, and --rounds is 1 or more.")
    model = Checkpoint.find(arguments.model).folder
    print(machine())
    if "scheduling" in parts:
        scheduling(rounds)
    if "start" in parts:
        start(model, rounds)
    if set(parts) - {"scheduling", "start"}:
        asyncio.run(through_a_server(model, parts, rounds))


if __name__ == "__main__":
    main()
