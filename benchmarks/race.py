"""Compares Tandem's HTTP API with other ways to run SmolVLM, and with benchmarks.floors.

The backends run one at a time, in an order that rotates. Each round has new random inputs, so only
the follow-up question can hit a cache. The machine's rates are measured again before each of
Tandem's runs.
"""

import argparse
import asyncio
import sys
from contextlib import AsyncExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import httpx

from benchmarks.common.machine import machine
from benchmarks.common.served import serving
from benchmarks.comparison.backends import Backend, library, server
from benchmarks.comparison.results import Entry, Results
from benchmarks.comparison.workloads import INT8, REUSE, TANDEM, WORKLOADS, Clip, Skipped
from benchmarks.floors import Floors
from tandem_core import __version__
from tandem_core.model.checkpoint import DEFAULT_MODEL, Checkpoint

ONLY_WORKLOAD = {INT8: "photo", REUSE: "clip"}
SETTLING_S = 0.5  # Idle threads spin for a moment before they sleep.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--llama-cpp", metavar="URL", help="a llama-server that has the model in 16 bits")
    add("--vllm", metavar="URL", help="a vLLM server that has the model, on its CPU back end")
    add(
        "--openvino",
        nargs=2,
        metavar=("PYTHON", "FOLDER"),
        help="a Python with optimum-intel, torchvision, av and num2words, and the exported model",
    )
    add("--no-transformers", action="store_true", help="leave transformers out")
    add("--int8", action="store_true", help="add Tandem with --quantization int8 to `photo`")
    add("--clip", type=Path, metavar="FILE", help="an MP4 from a fixed camera, for `clip`")
    add("--rounds", type=int, default=3)
    add(
        "--only",
        metavar="WORKLOAD[=ROUNDS],...",
        help=f"of {', '.join(WORKLOADS)}. `photo` includes the follow-up",
    )
    add("--json", type=Path, metavar="FILE", help="rewritten after each measurement")
    arguments = parser.parse_args()
    arguments.workloads = {}
    possible = [name for name in WORKLOADS if name != "clip" or arguments.clip]
    for wanted in arguments.only.split(",") if arguments.only else possible:
        name, _, rounds = wanted.partition("=")
        if name not in WORKLOADS or not (rounds or "0").isdecimal():
            parser.error(f"--only takes {', '.join(WORKLOADS)}, each alone or with =ROUNDS.")
        arguments.workloads[name] = int(rounds or arguments.rounds)
    if "clip" in arguments.workloads and not (arguments.clip and arguments.clip.is_file()):
        parser.error("The workload `clip` needs --clip, with a file that exists.")
    return arguments


async def start_backends(
    arguments: argparse.Namespace, model: Path, stack: AsyncExitStack
) -> list[Backend]:
    starting = []
    ours = f"{__version__}, torch {version('torch')}"
    variants = {TANDEM: []}
    if arguments.int8:
        variants[INT8] = ["--quantization=int8"]
    for name, flags in variants.items():
        served = stack.enter_context(serving(model, "--log-level=warning", *flags))
        starting.append(server(name, ours, served.url, is_tandem=True))
        if name == TANDEM and "clip" in arguments.workloads:
            starting.append(server(REUSE, ours, served.url, is_tandem=True))
    if url := arguments.llama_cpp:
        facts = facts_of("llama-server", url, "/props")
        file = Path(facts["model_path"]).name
        build = f"{facts['build_info']}, {file}, {facts['total_slots']} slots"
        starting.append(server("llama.cpp", build, url, is_tandem=False))
    if url := arguments.vllm:
        build = facts_of("vLLM server", url, "/version")["version"]
        starting.append(server("vLLM", build, url, is_tandem=False))
    if arguments.openvino:
        starting.append(library("OpenVINO", *arguments.openvino))
    if not arguments.no_transformers:
        starting.append(library("transformers", sys.executable, model))
    return [await stack.enter_async_context(each) for each in starting]


def facts_of(peer: str, url: str, path: str) -> dict[str, Any]:
    try:
        return httpx.get(httpx.URL(url).join(path), trust_env=False).raise_for_status().json()
    except httpx.HTTPError as error:
        sys.exit(f"No {peer} is ready at {url}: {error}")


async def run_workload(
    name: str,
    number: int,
    backends: list[Backend],
    floors: Floors,
    results: Results,
    arguments: argparse.Namespace,
) -> None:
    backends = [each for each in backends if ONLY_WORKLOAD.get(each.name, name) == name]
    workload = Clip(arguments.clip) if name == "clip" else WORKLOADS[name]()
    first = number % len(backends)
    print(f"Round {number + 1}, {name}", flush=True)
    for backend in backends[first:] + backends[:first]:
        await asyncio.sleep(SETTLING_S)
        if backend.is_tandem or backend is backends[first]:
            rates = floors.measure()
            print(f"  {rates}", flush=True)
            await asyncio.sleep(SETTLING_S)
        async for result in workload.run(backend):
            if isinstance(result, Skipped):
                results.skipped[result.row][backend.name] = result.reason
                continue
            floor, outcome = floors.seconds(result.work, rates), result.outcome
            facts = outcome.prompt_tokens, outcome.note, outcome.text, rates
            results.add(Entry(result.row, number + 1, backend.name, result.seconds, floor, *facts))
            if arguments.json:
                results.save(arguments.json)


async def compare(arguments: argparse.Namespace) -> None:
    model = Checkpoint.find(arguments.model).folder
    floors = Floors(model)
    async with AsyncExitStack() as stack:
        backends = await start_backends(arguments, model, stack)
        for backend in backends:
            await backend.warm_up(tower=not set(arguments.workloads) <= {"text", "texts"})
        versions = {backend.name: backend.version for backend in backends}
        results = Results(
            machine(), versions, [backend.name for backend in backends if backend.is_tandem]
        )
        for number in range(max(arguments.workloads.values())):
            for name, rounds in arguments.workloads.items():
                if number < rounds:
                    await run_workload(name, number, backends, floors, results, arguments)
    results.show()
    if arguments.json:
        results.save(arguments.json)


if __name__ == "__main__":
    asyncio.run(compare(parse_arguments()))
