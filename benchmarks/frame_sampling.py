"""Measures sampling 30 frames from 720p H.264 against decoding every frame with PyAV.

    python -m benchmarks.frame_sampling [--clips DIR] [--repeats N] [--grain LEVELS]

Draws a 60 s clip (30 frames a second, B-frames, a keyframe every 2 s), and one ten times as long.
Exits with 1 if a target is missed.

The time of `keyframes` sampling depends on the keyframes' share of the clip's bits, which is
printed. With --grain 0 the clip is a perfect pan, and that share is over half.
"""

import argparse
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from tandem_encoder.media.preprocessing import FRAMES_PER_BATCH
from tandem_encoder.media.reader import probe, read_frames
from tandem_encoder.media.types import FrameOptions, MediaFile, MediaLimits

SIZE = (1280, 720)
RATE = 30
SECONDS = 60
FRAMES = 30

Pictures = Iterator[tuple[int, Image.Image]]  # Each with its number in the clip.


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mb: float
    frames: int


def draw_clip(path: Path, grain: int) -> None:
    """A pan over a texture with detail at several scales, crossed by a second texture."""
    random = np.random.default_rng(0)

    def texture(width: int, height: int) -> np.ndarray:
        layers = [
            Image.fromarray(
                random.integers(0, 256, (height // cell, width // cell, 3), np.uint8)
            ).resize((width, height), Image.Resampling.BICUBIC)
            for cell in (80, 20, 4)
        ]
        blend = np.average(np.array(layers), axis=0, weights=(5, 2, 1))
        return np.asarray(blend * (1 - grain / 255), np.uint8)  # Leaves room to add the grain.

    width, height = SIZE
    background, foreground = texture(2 * width, 2 * height), texture(320, 320)
    specks = random.integers(0, grain + 1, (height // 2, width // 2, 1), np.uint8)
    noise = specks.repeat(4, axis=0).repeat(4, axis=1).repeat(3, axis=2)
    group = str(2 * RATE)
    options = {"preset": "veryfast", "g": group, "sc_threshold": "0", "bf": "3"}
    with av.open(path, "w", "mp4") as output:
        stream = output.add_stream("libx264", RATE, options, width=width, height=height)
        stream.thread_type = "FRAME"
        for number in range(SECONDS * RATE):
            left = round(width / 2 * (1 + np.sin(number / 200)))
            top = round(height / 2 * (1 + np.cos(number / 300)))
            pixels = background[top : top + height, left : left + width].copy()
            at = 7 * number % (width - 320)
            pixels[200:520, at : at + 320] = foreground
            down, across = random.integers((height, width))
            pixels += noise[down : down + height, across : across + width]
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        output.mux(stream.encode())


def repeat_clip(clip: Path, path: Path, times: int) -> None:
    with av.open(path, "w", "mp4") as output:
        with av.open(clip) as source:
            stream = output.add_stream_from_template(source.streams.video[0])
        for turn in range(times):
            with av.open(clip) as source:
                for packet in source.demux(video=0):
                    if packet.pts is not None and packet.dts is not None:
                        shift = int(turn * SECONDS / packet.time_base)
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = stream
                        output.mux(packet)


def sample(path: Path, options: FrameOptions) -> Pictures:
    file = MediaFile(path)
    plan = probe(file, "video", options, MediaLimits())
    for first in range(0, len(plan.frames), FRAMES_PER_BATCH):
        batch = plan.frames[first : first + FRAMES_PER_BATCH]
        numbers = (frame.key for frame in batch)
        yield from zip(numbers, read_frames(file, plan, batch, (0, 0, 0)), strict=True)


def decode_everything(path: Path, wanted: Collection[int]) -> Pictures:
    """Converts only the frames wanted to RGB, as a careful reader would."""
    with av.open(path) as source:
        for number, frame in enumerate(source.decode(video=0)):
            if number in wanted:
                # Players take untagged 720p as BT.709, and so does Tandem. PyAV takes BT.601.
                yield number, frame.to_image(src_colorspace="ITU709")


def checksums(pictures: Pictures) -> dict[int, int]:
    return {number: zlib.crc32(picture.tobytes()) for number, picture in pictures}


def timed(read: Callable[..., Pictures], *args: Any) -> Measurement:
    next(read(*args))  # Warm up, because a real worker is long-lived.
    start = time.perf_counter()
    frames = sum(1 for _ in read(*args))
    seconds = time.perf_counter() - start
    # Not getrusage, whose peak a new process inherits from its parent.
    peak_kb = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return Measurement(seconds, int(peak_kb) / 1024, frames)


def describe(path: Path) -> str:
    with av.open(path) as source:
        in_keyframes = sum(packet.size for packet in source.demux() if packet.is_keyframe)
    size = path.stat().st_size
    return f"{size * 8 / SECONDS / 1e6:.1f} Mbit/s, {in_keyframes / size:.0%} of it in keyframes"


def report(folder: Path, repeats: int, grain: int) -> bool:
    def measure(name: str, read: Callable[..., Pictures], *args: Any) -> Measurement:
        """Returns the median run. Each run has a new process, to measure its peak memory."""
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            runs = [pool.submit(timed, read, *args).result() for _ in range(repeats)]
        run = sorted(runs, key=lambda run: run.seconds)[repeats // 2]
        print(f"{name:<32}{run.seconds:7.2f} s{run.peak_mb:7.0f} MB{run.frames:5} frames")
        return run

    short, long = folder / f"60s-grain{grain}.mp4", folder / f"600s-grain{grain}.mp4"
    if not long.exists():
        draw_clip(short, grain)
        repeat_clip(short, long, 10)
    print(f"The 60 s clip has {describe(short)}.\n")

    sampled = checksums(sample(short, FrameOptions(FRAMES)))
    identical = sampled == checksums(decode_everything(short, sampled))
    uniform = measure("uniform", sample, short, FrameOptions(FRAMES))
    keyframes = measure("keyframes", sample, short, FrameOptions(FRAMES, sampling="keyframes"))
    everything = measure("decoding every frame", decode_everything, short, set(sampled))
    # Start at 2 s. From 0 s every sampled frame would be a keyframe, which is unrealistically fast.
    longer = measure("uniform, 600 s clip", sample, long, FrameOptions(FRAMES, start_s=2))
    opening = measure("first 10 s of the 600 s clip", sample, long, FrameOptions(fps=2, end_s=10))
    ending = measure("last 10 s of the 600 s clip", sample, long, FrameOptions(fps=2, start_s=590))

    ratios = [
        ("uniform / every frame, time", uniform.seconds / everything.seconds, 0.5),
        ("keyframes / every frame, time", keyframes.seconds / everything.seconds, 0.1),
        ("600 s / 60 s, time", longer.seconds / uniform.seconds, 3),
        ("600 s / 60 s, peak memory", longer.peak_mb / uniform.peak_mb, 1.1),
        ("last / first 10 s, time", ending.seconds / opening.seconds, 1.5),
    ]
    print()
    for name, ratio, target in ratios:
        print(f"{name:<32}{ratio:7.3f}   {'within' if ratio <= target else 'MISSES'} {target}")
    print(f"{'pixels of uniform':<32}{'identical' if identical else 'DIFFER'}")
    return identical and all(ratio <= target for _, ratio, target in ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clips", type=Path, help="a folder that keeps the clips between runs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--grain", type=int, default=12, help="sensor noise, in levels of 255")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.clips or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        return 0 if report(folder, args.repeats, args.grain) else 1


if __name__ == "__main__":
    sys.exit(main())
