"""Measures the peak resident memory of reading the largest allowed RGBA PNG (Linux)."""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from PIL import Image

from tandem_encoder.media.preprocessing import PixelSpec, preprocess
from tandem_encoder.media.reader import probe
from tandem_encoder.media.types import WHITE, FrameOptions, MediaFile, MediaLimits

SIDE = 15_800


def draw(path: Path) -> None:
    Image.new("RGBA", (SIDE, SIDE), (200, 40, 40, 128)).save(path, compress_level=1)


def read(path: Path) -> None:
    """Does what a media worker does for the default model."""
    started = time.process_time()
    probed = probe(MediaFile(path), None, FrameOptions(), MediaLimits())
    spec = PixelSpec(probed.frames, ((2048, 2048),), Image.Resampling.LANCZOS)
    preprocess(MediaFile(path), probed, WHITE, [spec])
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{SIDE}x{SIDE} RGBA, {4 * SIDE**2 / 1e9:.2f} GB decoded: a peak of {peak_gb:.2f} GB, "
        f"and {time.process_time() - started:.1f} s of CPU"
    )


def main() -> None:
    fresh_processes = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, fresh_processes:
        for step in (draw, read):
            fresh_processes.submit(step, Path(folder, "large.png")).result()


if __name__ == "__main__":
    main()
