"""Races Tandem, through its HTTP gateway, against other ways to run SmolVLM and against the floors.

They take turns, in an order that rotates. Every round has words and pixels that none has seen, so
only the follow-up can use a cache. The machine's rates are measured anew before each of
Tandem's turns.
"""

import argparse
import asyncio
import sys
from contextlib import AsyncExitStack
from importlib.metadata import version
from pathlib import Path

import httpx

from benchmarks.common.served import serving
from benchmarks.comparison.backends import Racer, library, server
from benchmarks.comparison.results import Board, Entry
from benchmarks.comparison.workloads import HEATS, Absence
from benchmarks.floors import Floors, machine
from tandem_core.model.checkpoint import DEFAULT_MODEL, Checkpoint

INT8 = "Tandem, int8"
SETTLING_S = 0.5  # Idle threads spin for a moment before they sleep.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--llama-cpp", metavar="URL", help="a llama-server that has the model in 16 bits")
    add(
        "--openvino",
        nargs=2,
        metavar=("PYTHON", "FOLDER"),
        help="a Python with optimum-intel, torchvision, av and num2words, and the exported model",
    )
    add("--no-transformers", action="store_true", help="leave transformers out")
    add("--int8", action="store_true", help="add Tandem with --quantization int8 to `photo`")
    add("--rounds", type=int, default=3)
    add(
        "--only",
        default=",".join(HEATS),
        metavar="HEAT[=ROUNDS],...",
        help="of %(default)s. `photo` includes the follow-up",
    )
    add("--json", type=Path, metavar="FILE", help="rewritten after each measurement")
    arguments = parser.parse_args()
    arguments.heats = {}
    for wanted in arguments.only.split(","):
        name, _, rounds = wanted.partition("=")
        if name not in HEATS or not (rounds or "0").isdecimal():
            parser.error(f"--only takes {', '.join(HEATS)}, each alone or with =ROUNDS.")
        arguments.heats[name] = int(rounds or arguments.rounds)
    return arguments


async def line_up(arguments: argparse.Namespace, model: Path, stack: AsyncExitStack) -> list[Racer]:
    entrants = []
    ours = f"{version('tandem-vlm')}, torch {version('torch')}"
    for name, flags in [("Tandem", []), *[(INT8, ["--quantization=int8"])] * arguments.int8]:
        served = stack.enter_context(serving(model, "--log-level=warning", *flags))
        entrants.append(server(name, ours, served.url, is_tandem=True))
    if url := arguments.llama_cpp:
        entrants.append(server("llama.cpp", build_of(url), url, is_tandem=False))
    if arguments.openvino:
        entrants.append(library("OpenVINO", *arguments.openvino))
    if not arguments.no_transformers:
        entrants.append(library("transformers", sys.executable, model))
    return [await stack.enter_async_context(entrant) for entrant in entrants]


def build_of(llama_cpp: str) -> str:
    try:
        facts = httpx.get(httpx.URL(llama_cpp).join("/props"), trust_env=False)
        facts = facts.raise_for_status().json()
    except httpx.HTTPError as error:
        sys.exit(f"No llama-server is ready at {llama_cpp}: {error}")
    return f"{facts['build_info']}, {Path(facts['model_path']).name}, {facts['total_slots']} slots"


async def run_heat(
    name: str, number: int, racers: list[Racer], floors: Floors, board: Board, file: Path | None
) -> None:
    racers = [racer for racer in racers if racer.name != INT8 or name == "photo"]
    heat, first = HEATS[name](), number % len(racers)
    print(f"Round {number + 1}, {name}", flush=True)
    for racer in racers[first:] + racers[:first]:
        await asyncio.sleep(SETTLING_S)
        if racer.is_tandem or racer is racers[first]:
            rates = floors.measure()
            print(f"  {rates}", flush=True)
            await asyncio.sleep(SETTLING_S)
        async for result in heat.run(racer):
            if isinstance(result, Absence):
                board.absences[result.row][racer.name] = result.reason
                continue
            floor, outcome = floors.seconds(result.work, rates), result.outcome
            facts = outcome.prompt_tokens, outcome.note, outcome.text, rates
            board.add(Entry(result.row, number + 1, racer.name, result.seconds, *floor, *facts))
            if file:
                board.save(file)


async def race(arguments: argparse.Namespace) -> None:
    model = Checkpoint.find(arguments.model).folder
    floors = Floors(model)
    async with AsyncExitStack() as stack:
        racers = await line_up(arguments, model, stack)
        for racer in racers:
            await racer.warm_up(tower=not set(arguments.heats) <= {"text", "texts"})
        versions = {racer.name: racer.version for racer in racers}
        board = Board(machine(), versions, [racer.name for racer in racers if racer.is_tandem])
        for number in range(max(arguments.heats.values())):
            for name, rounds in arguments.heats.items():
                if number < rounds:
                    await run_heat(name, number, racers, floors, board, arguments.json)
    board.show()
    if arguments.json:
        board.save(arguments.json)


if __name__ == "__main__":
    asyncio.run(race(parse_arguments()))
