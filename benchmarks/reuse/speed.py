"""Measures the time and the memory of `reuse_still`, against the exact path on the same server."""

import argparse
import asyncio
import base64
import io
import time
import uuid
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import av

import tandem
from benchmarks.common.served import Served, serving
from benchmarks.comparison.backends import library
from benchmarks.reuse.footage import find
from tandem_core.model.checkpoint import DEFAULT_MODEL

FILES = "room.mp4", "table.mp4", "vtest.avi", "bigbuckbunny.mp4"
CLIP = {"num_frames": 30, "end_s": 60}
QUESTION, TOKENS = "Describe this video.", 64


class Result(NamedTuple):
    plan_s: float
    tower_s: float
    whole_s: float
    share: float
    encoder_mb: float


def measure(served: Served, client: tandem.Client, path: Path, **options: Any) -> Result:
    """A new salt keeps every cache out. The encoder's peak memory is for this request alone."""
    process = Path(f"/proc/{served.replicas('encoder')[0].pid}")
    (process / "clear_refs").write_text("5")
    options |= {"max_tokens": TOKENS, "ignore_eos": True, "cache_salt": uuid.uuid4().hex}
    started_at = time.perf_counter()
    answer = client.ask(QUESTION, path, temperature=0, **options)
    whole_s = time.perf_counter() - started_at
    peak_kib = int((process / "status").read_text().partition("VmHWM:")[2].split()[0])
    timings, share = answer.timings, answer.media[0].computed_share or 1
    return Result(timings["plan_s"], timings["tower_s"], whole_s, share, peak_kib * 1024 / 1e6)


async def openvino_s(python: str, folder: str, path: Path) -> float:
    """The time for the same request. OpenVINO is the fastest other engine on videos."""
    cut = io.BytesIO()
    with av.open(path) as source, av.open(cut, "w", "mp4") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size and packet.dts * packet.time_base < CLIP["end_s"]:
                packet.stream = stream
                output.mux(packet)
    url = f"data:video/mp4;base64,{base64.b64encode(cut.getvalue()).decode()}"
    async with library("OpenVINO", python, Path(folder)) as peer:
        peer.best_precision["media"] = peer.precisions[0]
        for frames in (2, CLIP["num_frames"]):  # The first is a warm-up.
            video = {"type": "video_url", "video_url": {"url": url, "num_frames": frames}}
            chat = [{"role": "user", "content": [video, {"type": "text", "text": QUESTION}]}]
            outcome = await peer.answer([chat], TOKENS)
    return outcome.total_s


def show(name: str, result: Result, exact: Result | None = None) -> None:
    line = (
        f"{name}: computes {result.share:.2f}, plan {result.plan_s:.2f} s, tower "
        f"{result.tower_s:.2f} s, whole {result.whole_s:.2f} s, encoder {result.encoder_mb:.0f} MB"
    )
    if exact:
        tower, whole = exact.tower_s / result.tower_s, exact.whole_s / result.whole_s
        line += f"; tower {tower:.2f}x as fast, whole {whole:.2f}x"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It has the recordings.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--files", nargs="+", default=FILES)
    parser.add_argument("--rounds", type=int, default=1, help="The median of these is shown.")
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "FOLDER"), help="As in race.py.")
    arguments = parser.parse_args()
    paths = [find(arguments.folder, name) for name in arguments.files]
    with (
        serving(arguments.model, "--log-level=error") as served,
        tandem.Client(served.address) as c,
    ):
        measure(served, c, paths[0], num_frames=2)
        for path in paths:
            ways: dict[str, dict[str, Any]] = {"exact": {}, "reuse": {"reuse_still": True}}
            if path.name == FILES[-1]:  # The worst case: the frames are compared, and all run.
                ways["threshold 0"] = {"reuse_still": True, "reuse_threshold": 0}
            rounds = [
                [measure(served, c, path, **CLIP, **options) for options in ways.values()]
                for _ in range(arguments.rounds)
            ]
            results = [
                Result(*map(median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)
            ]
            for name, result in zip(ways, results, strict=True):
                show(f"{path.name}, {name}", result, None if name == "exact" else results[0])
            if arguments.openvino and path.name == FILES[0]:
                seconds = asyncio.run(openvino_s(*arguments.openvino, path))
                lead = seconds / results[1].whole_s
                print(f"{path.name}, OpenVINO: whole {seconds:.2f} s; reuse is {lead:.2f}x as fast")
        longer = measure(served, c, paths[0], num_frames=90, reuse_still=True)
        show(f"{paths[0].name}, reuse, 90 frames", longer)


if __name__ == "__main__":
    main()
