"""Measures the tiers' CPU time in Qwen2.5-VL-7B's shape, over a stand-in for an H100.

engine      The engine thread's time for each sequence in a step, with 256 answers.
prefill     The engine thread's time in a step of 2,048 prefill rows.
gateway     The gateway's time for each streamed token, with 64 answers over HTTP and over gRPC.
embeddings  The time from the tower's output to the decoder's input, for one new photo at a time.
            The decoder's part is its time outside the forward pass, minus that of an equal text.
idle        The share of time in which the device has no work, with 64 answers and with 256.

Contexts have about 2,300 tokens, and requests set a temperature and a repetition penalty. Answers
share most of their prompt, so that they start quickly. The floor counts each whole context.
"""

import argparse
import gc
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import uvloop

from benchmarks.common.machine import machine
from benchmarks.gpu_report import plan
from benchmarks.gpu_report.models import shapes
from benchmarks.host import checkpoint, table
from benchmarks.host.loads import Loads, Size
from benchmarks.host.tiers import ROOT, TIERS, running
from benchmarks.host.words import words

_SHAPE = shapes.real(plan.DENSE, layers_of_7b=28)
_MAX_SEQUENCES = 256
_LOADS = {
    "http256": partial(Loads.decode, batch=256, protocol="http"),
    "http64": partial(Loads.decode, batch=64, protocol="http"),
    "grpc64": partial(Loads.decode, batch=64, protocol="grpc"),
    "prefill": Loads.prefill,
    "embeddings": Loads.embeddings,
}


def main() -> None:
    options = _options()
    rows = [row for item in options.only or table.ITEMS for row in table.ITEMS[item]]
    checkouts = [ROOT, options.against] if options.against else [ROOT]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        model, sides = Path(scratch, "model"), []
        checkpoint.write(_SHAPE, model)
        for number, checkout in enumerate(checkouts):
            log = Path(scratch, f"{number}.log")
            profiled = options.profile if number == 0 else None
            tiers = running(
                checkout,
                model,
                log,
                _MAX_SEQUENCES,
                stream_interval=options.stream_interval,
                profiled=profiled,
            )
            sides.append(
                Loads(stack.enter_context(tiers), words(_SHAPE.text["vocab_size"]), Size())
            )
        for side in sides:
            side.tiers.wait_until_ready()
        gc.freeze()  # Otherwise the clients pause while the collector scans torch's objects.
        names = list(dict.fromkeys(row.load for row in rows))
        results = uvloop.run(_measure(sides, names, options))
    print(f"CPU time on {machine()}, median of {options.rounds} round(s)")
    print(*table.lines(rows, results[0], results[1] if options.against else None), sep="\n")
    if options.profile:
        print(f"The profiler slowed the {options.profile}. Its profiles are in {options.out}.")


async def _measure(
    sides: list[Loads], names: list[str], options: argparse.Namespace
) -> list[table.Rounds]:
    results: list[table.Rounds] = [defaultdict(list) for _ in sides]
    turns = list(zip(sides, results, strict=True))
    for number in range(1, options.rounds + 1):
        for name in names:
            print(f"Round {number} of {options.rounds}: {name}", file=sys.stderr)
            if options.profile:
                options.out.mkdir(parents=True, exist_ok=True)
                sides[0].profile = options.out.resolve() / f"{name}-{options.profile}"
            for side, rounds in turns:
                rounds[name].append(await _LOADS[name](side))
        turns.reverse()
    return results


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.host",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="also run this checkout")
    parser.add_argument("--only", nargs="+", choices=table.ITEMS, help="measure only these items")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stream-interval", type=int, help="give this flag to both decoders")
    parser.add_argument("--profile", choices=TIERS, help="profile this tier in each load")
    parser.add_argument("--out", type=Path, default=Path("build/host"), help="for the profiles")
    options = parser.parse_args()
    if options.against and not (options.against / "decoder_svc").is_dir():
        parser.error(f"{options.against} is not a checkout of Tandem.")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if options.profile and sys.version_info >= (3, 12):
        parser.error("--profile needs Python 3.11. Later versions cannot profile each thread.")
    return options


if __name__ == "__main__":
    main()
