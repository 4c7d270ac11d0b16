"""Draws two sample images and a sample video, for a run without input files."""

import random
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

_RATE = 10
_FRAMES = 60


def draw_images(folder: Path) -> list[Path]:
    """Draws a wide and a tall image, in sizes that every family has to resize."""
    files = [folder / "wide.png", folder / "tall.png"]
    for seed, (file, size) in enumerate(zip(files, [(650, 310), (190, 410)], strict=True)):
        _shapes(seed, size).save(file)
    return files


def draw_clip(folder: Path) -> Path:
    file = folder / "clip.mp4"
    with av.open(file, "w") as container:
        stream = container.add_stream("mpeg4", _RATE)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 320, 180, "yuv420p"
        for number in range(_FRAMES):
            picture = _shapes(2, (codec.width, codec.height), shift=number / _FRAMES)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")))
        container.mux(stream.encode())
    return file


def _shapes(seed: int, size: tuple[int, int], shift: float = 0) -> Image.Image:
    rng, (width, height) = random.Random(seed), size
    picture = Image.frombytes("RGB", (3, 3), bytes(rng.randrange(150, 256) for _ in range(27)))
    picture = picture.resize(size, Image.Resampling.BICUBIC)
    draw, radius = ImageDraw.Draw(picture), min(size) / 5
    for shape, colour in ((draw.ellipse, "red"), (draw.rectangle, "blue"), (draw.ellipse, "green")):
        x, y = (rng.random() + shift) % 1 * width, rng.uniform(radius, height - radius)
        shape((x - radius, y - radius, x + radius, y + radius), colour)
    return picture
