"""Compares a batch job on 60 s clips with a plain loop of PyAV and transformers' generate.

    python -m benchmarks.batch.clips [--clips N] [--frames N] [--tokens N] [--keep DIR]

Both get the same frames, prompt and number of tokens. Model loading is not timed. The loop
runs in whichever precision is faster on this machine. Exits with 1 if the target is missed.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import av
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from benchmarks.frame_sampling import RATE, SECONDS, draw_clip
from tandem import BatchReport, launch, run_batch
from tandem.verify import models
from tandem.verify.media import Clip
from tandem.verify.processors import Processor, Turn
from tandem_core.model.checkpoint import DEFAULT_MODEL, Checkpoint

PROMPT = "Describe what happens in this video."
GRAIN = 12
TARGET = 1.3


class PlainLoop:
    def __init__(self, model: Path, dtype: torch.dtype) -> None:
        self.model = models.load(Checkpoint(model), dtype)
        self.processor = Processor(Checkpoint(model))
        self.extracting_s = 0.0

    def caption(self, clip: Path, timestamps_s: Sequence[float], tokens: int) -> int:
        """Returns the number of prompt tokens."""
        started = time.perf_counter()
        numbers = [round(time_s * RATE) for time_s in timestamps_s]
        frames = [seek_to(clip, number) for number in numbers]
        self.extracting_s += time.perf_counter() - started

        metadata = VideoMetadata(SECONDS * RATE, RATE, duration=SECONDS, frames_indices=numbers)
        inputs = self.processor([Turn("user", [Clip(frames, metadata), PROMPT])])
        inputs["pixel_values"] = inputs["pixel_values"].to(self.model.dtype)
        self.model.generate(
            **inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=None, use_cache=True
        )
        return int(inputs["input_ids"].shape[1])


def seek_to(clip: Path, number: int) -> Image.Image:
    """Decodes from the previous keyframe. Most scripts decode every frame, which is slower."""
    with av.open(clip) as source:
        source.seek(int(number / RATE * av.time_base))
        return next(f for f in source.decode(video=0) if round(f.time * RATE) >= number).to_image()


def quicker_loop(model: Path, clip: Path, frames: int, tokens: int) -> PlainLoop:
    """Times float32 and bfloat16 on one frame, and returns the faster loop."""

    def time_s(loop: PlainLoop) -> float:
        started = time.perf_counter()
        loop.caption(clip, [1.0], max(1, tokens // frames))
        return time.perf_counter() - started

    loops = [PlainLoop(model, dtype) for dtype in (torch.float32, torch.bfloat16)]
    return min(loops, key=lambda loop: min(time_s(loop), time_s(loop)))


def distinct_copies(clip: Path, folder: Path, count: int) -> None:
    """Pads each copy differently. Caches are keyed by a file's digest, so no copy hits them."""
    folder.mkdir()
    for number in range(count):
        with Path(shutil.copy(clip, folder / f"{number}.mp4")).open("ab") as copy:
            copy.write((8 + number).to_bytes(4) + b"free" + bytes(number))


def run_job(model: Path, clip: Path, folder: Path, frames: int, tokens: int) -> BatchReport:
    with launch(model) as client:
        client.ask("Warm up.", clip, num_frames=1, max_tokens=2)
        options = {"num_frames": frames, "max_tokens": tokens, "ignore_eos": True}
        return run_batch(client, folder, folder.with_suffix(".jsonl"), prompt=PROMPT, **options)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--clips", type=int, default=4)
    parser.add_argument("--frames", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the clip between runs")
    args = parser.parse_args()
    model = Checkpoint.find(args.model).folder
    with tempfile.TemporaryDirectory() as scratch:
        clip, folder = (args.keep or Path(scratch)) / f"60s-grain{GRAIN}.mp4", Path(scratch, "in")
        if not clip.exists():
            clip.parent.mkdir(parents=True, exist_ok=True)
            draw_clip(clip, GRAIN)
        distinct_copies(clip, folder, args.clips)
        report = run_job(model, clip, folder, args.frames, args.tokens)
        assert report.captioned == args.clips

        loop = quicker_loop(model, clip, args.frames, args.tokens)
        loop.extracting_s, started = 0.0, time.perf_counter()
        for line in map(json.loads, report.output.read_bytes().splitlines()):
            length = loop.caption(folder / line["path"], line["timestamps_s"], args.tokens)
            assert length == line["usage"]["prompt_tokens"]
        loop_s = time.perf_counter() - started

    ratio = loop_s / report.elapsed_s
    print(f"\nThe job:  {60 * args.clips / report.elapsed_s:5.2f} clips a minute")
    print(
        f"The loop: {60 * args.clips / loop_s:5.2f} clips a minute, in {loop.model.dtype}"
        f", {loop.extracting_s / loop_s:.0%} of it extracting frames"
    )
    stages = ("media_decode_s", "tower_s", "prefill_s", "decode_s")
    spent = ", ".join(f"{stage} {report.timings[stage]:.1f}" for stage in stages)
    print(f"The job's stages overlap: {spent}, within {report.elapsed_s:.1f} s in all")
    print(f"Job / loop: {ratio:.2f}x, which {'meets' if ratio >= TARGET else 'MISSES'} {TARGET}")
    return 0 if ratio >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
