"""Checks the figures of GuideLLM, aiperf and `tandem bench` against the gateway's request log.

Each tool needs an environment of its own:

    python -m venv guidellm && guidellm/bin/pip install 'guidellm[vision]'
    python -m venv aiperf && aiperf/bin/pip install aiperf

The tools take turns to send generated images to one server. A shared machine changes its speed
between turns, so each tool is compared with the log of its own requests. Exits with 1 if a request
fails, a count differs, or a mean time differs by over 10%. Other flags go to `tandem serve`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import IO, NamedTuple

from benchmarks.common.machine import machine
from benchmarks.common.served import serving
from tandem_core.model.checkpoint import Checkpoint
from tests.support.models import tiny_model

WIDTH, HEIGHT, TEXT_TOKENS = 512, 384, 32
TOLERANCE = 0.1
TOOL_TIMEOUT_S, LOG_TIMEOUT_S = 1800, 10


class Figures(NamedTuple):
    requests: int
    failed: int
    prompt_tokens: int
    output_tokens: int
    first_token_ms: float
    per_token_ms: float


@dataclass(frozen=True)
class Load:
    url: str
    model: Path
    requests: int
    concurrency: int
    output_tokens: int
    folder: Path

    def run(self, *command: object, offline: bool = True) -> None:
        variables = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        variables["HF_HUB_OFFLINE"] = "1" if offline else ""
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TOOL_TIMEOUT_S,
        )
        if done.returncode:
            sys.exit(f"{done.stdout[-4000:]}\n{command[0]} exited with {done.returncode}.")

    def read(self, name: str) -> dict:
        return json.loads((self.folder / name).read_text())


def guidellm(program: Path, load: Load) -> Figures:
    text = f"prompt_tokens={TEXT_TOKENS},output_tokens={load.output_tokens}"
    load.run(
        program,
        "run",
        f"--backend=kind=openai_http,target={load.url}",
        f"--profile=kind=concurrent,streams={load.concurrency}",
        f"--data=kind=synthetic_text,{text}",
        f"--data=kind=synthetic_image,width={WIDTH},height={HEIGHT}",
        f"--data-loader=kind=pytorch,samples={load.requests}",
        f"--constraint=kind=max_requests,count={load.requests}",
        "--output=kind=json,path=guidellm.json",
        "--disable-progress",
    )
    metrics = load.read("guidellm.json")["benchmarks"][0]["metrics"]
    totals = metrics["request_totals"]
    return Figures(
        totals["total"],
        totals["total"] - totals["successful"],
        round(metrics["prompt_token_count"]["successful"]["total_sum"]),
        round(metrics["output_token_count"]["successful"]["total_sum"]),
        metrics["time_to_first_token_ms"]["successful"]["mean"],
        # Its time_per_output_token_ms includes the wait for the first token.
        metrics["inter_token_latency_ms"]["successful"]["mean"],
    )


def aiperf(program: Path, load: Load) -> Figures:
    load.run(
        program,
        "profile",
        f"--url={load.url}",
        f"--model={load.model}",
        "--endpoint-type=chat",
        "--streaming",
        f"--concurrency={load.concurrency}",
        f"--request-count={load.requests}",
        f"--isl={TEXT_TOKENS}",
        f"--osl={load.output_tokens}",
        "--extra-inputs=ignore_eos:true",
        f"--image-width-mean={WIDTH}",
        f"--image-height-mean={HEIGHT}",
        "--use-server-token-count",
        "--no-gpu-telemetry",
        "--no-server-metrics",
        "--artifact-dir=aiperf",
        # Offline, it takes a folder for a hub name. For a folder, it does not call the hub.
        offline=False,
    )
    report = load.read("aiperf/profile_export_aiperf.json")
    ended, succeeded = (report[f"{kind}request_count"]["avg"] for kind in ("completed_", ""))
    return Figures(
        round(ended),
        round(ended - succeeded),
        round(report["total_isl"]["avg"]),
        round(report["total_osl"]["avg"]),
        report["time_to_first_token"]["avg"],
        report["inter_token_latency"]["avg"],
    )


def tandem_bench(python: Path, load: Load) -> Figures:
    load.run(
        *(python, "-m", "tandem", "bench"),
        f"--base-url={load.url}/v1",
        f"--max-concurrency={load.concurrency}",
        f"--num-prompts={load.requests}",
        "--num-warmups=0",
        "--mix=image=1",
        f"--image-size={WIDTH}x{HEIGHT}",
        f"--input-len={TEXT_TOKENS}",
        f"--output-len={load.output_tokens}",
        "--result-filename=bench.json",
    )
    report = load.read("bench.json")
    return Figures(
        report["completed"] + report["failed"],
        report["failed"],
        report["tokens"]["prompt"],
        report["tokens"]["output"],
        1000 * report["times"]["ttft_s"]["mean"],
        1000 * report["times"]["tpot_s"]["mean"],
    )


def logged(log: IO[str], expected: int) -> Figures:
    """Sums up the log's new lines. The gateway writes a line just after its answer ends."""
    text, deadline = log.read(), time.monotonic() + LOG_TIMEOUT_S
    while text.count('"event":"request"') < expected and time.monotonic() < deadline:
        time.sleep(0.1)
        text += log.read()
    lines = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    served = [line for line in lines if line["outcome"] == "ok"]
    if not all(line["image_tokens"] for line in served):
        sys.exit("A request had no image.")
    return Figures(
        len(lines),
        len(lines) - len(served),
        sum(line["prompt_tokens"] for line in served),
        sum(line["completion_tokens"] for line in served),
        1000 * mean(line["receive_s"] + line["first_token_s"] for line in served),
        1000 * mean(line["decode_s"] / (line["completion_tokens"] - 1) for line in served),
    )


def compare(reported: Figures, log: Figures, load: Load) -> bool:
    wanted = {
        "requests": load.requests,
        "failed": 0,
        "prompt_tokens": log.prompt_tokens,
        "output_tokens": load.requests * load.output_tokens,
    }
    agreements = []
    for name, ours, theirs in zip(Figures._fields, log, reported, strict=True):
        if name in wanted:
            agrees, ratio = theirs == ours == wanted[name], ""
        else:
            agrees, ratio = abs(theirs / ours - 1) <= TOLERANCE, f"{theirs / ours:.3f}"
        print(f"  {name:15} {theirs:>9.6g} {ours:>9.6g} {ratio:>6} {'' if agrees else 'MISSED'}")
        agreements.append(agrees)
    return all(agreements)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--guidellm", type=Path, help="GuideLLM's program.")
    parser.add_argument("--aiperf", type=Path, help="aiperf's program.")
    parser.add_argument("--model", help="By default, the tests' tiny model.")
    parser.add_argument("--requests", type=int, default=48)
    parser.add_argument("--concurrency", type=int, default=4)
    parser.add_argument("--output-tokens", type=int, default=256)
    args, flags = parser.parse_known_args()
    if args.output_tokens < 2:
        parser.error("The time per token needs --output-tokens 2 or more.")
    programs = {tandem_bench: Path(sys.executable), guidellm: args.guidellm, aiperf: args.aiperf}
    print(machine())
    agreements = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (tiny := folder / "model").mkdir()
        # The server names the model by its folder, so the tools find the tokenizer there.
        model = Checkpoint.find(args.model).folder if args.model else tiny_model.write(tiny)
        model = model.absolute()
        with (
            (folder / "log").open("a") as written,
            (folder / "log").open() as log,
            serving(model, *flags, log=written) as server,
        ):
            sizes = args.requests, args.concurrency, args.output_tokens
            load = Load(server.url, model, *sizes, folder)
            for tool, program in programs.items():
                if program:
                    reported = tool(program.absolute(), load)
                    print(f"{tool.__name__:17} {'reported':>9} {'log':>9} {'ratio':>6}")
                    agreements.append(compare(reported, logged(log, reported.requests), load))
    return 0 if all(agreements) else 1


if __name__ == "__main__":
    sys.exit(main())
