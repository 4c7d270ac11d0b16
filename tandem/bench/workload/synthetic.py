"""Random images, videos and prompts, which no cache has seen. They depend only on the seed."""

import io
from random import Random

from PIL import Image, ImageChops, ImageDraw

Size = tuple[int, int]

_FRAME_RATE = 24
_SHAPES = 12
_GRAIN = 16
# These words are so common that most tokenizers have one token for each.
_WORDS = """
    air animal apple autumn back ball bank bed bird black blue boat book box bread bridge bright
    brother car cat chair child city clock cloud coast cold corner dark day deep dog door dream
    early earth evening eye farm field fire fish floor flower forest friend game garden glass gold
    grass green ground hand heavy hill home horse house ice iron island key king lake land letter
    light little long market milk moon morning mother mountain music night north ocean old paper
    park people plant quiet rain red river road rock room round salt sand school sea ship sister
    sky small snow song south spring star stone storm street summer sun table town train tree
    valley village voice wall warm water wheel white wind window winter wood world yellow young
""".split()  # noqa: SIM905


def prompt(rng: Random, words: int) -> str:
    """The instruction comes after the random words, so that prompts share no prefix."""
    return " ".join(rng.choices(_WORDS, k=words)) + ". Write a long story about this."


def picture(rng: Random, size: Size) -> bytes:
    """A JPEG. Noise gives it about the file size and the decoding time of a photo."""
    file = io.BytesIO()
    _scene(rng, size).save(file, "JPEG", quality=90)
    return file.getvalue()


def clip(rng: Random, size: Size, seconds: float) -> bytes:
    """An MP4 that pans across a scene. Both sides must be even."""
    import av  # Imported here, because every command imports this module and few need these.
    import numpy as np

    width, height = size
    frames = max(1, round(seconds * _FRAME_RATE))
    scene = np.asarray(_scene(rng, (2 * width, height)))
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        if "libx264" in av.codecs_available:
            stream = container.add_stream("libx264", _FRAME_RATE, {"preset": "superfast"})
        else:
            stream = container.add_stream("mpeg4", _FRAME_RATE)
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        codec.gop_size = 2 * _FRAME_RATE
        codec.thread_count = 1  # With more threads, the bytes would depend on the machine.
        for number in range(frames):
            left = number * width // frames
            view = np.ascontiguousarray(scene[:, left : left + width])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _scene(rng: Random, size: Size) -> Image.Image:
    width, height = size
    scene = Image.frombytes("RGB", (4, 3), rng.randbytes(36)).resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(scene)
    for _ in range(_SHAPES):
        x, y = rng.uniform(0, width), rng.uniform(0, height)
        radius = min(size) * rng.uniform(0.04, 0.16)
        shape = rng.choice((draw.ellipse, draw.rectangle))
        shape((x - radius, y - radius, x + radius, y + radius), tuple(rng.randbytes(3)))
    grain = Image.frombytes("L", size, rng.randbytes(width * height)).point(lambda v: v % _GRAIN)
    return ImageChops.add(scene, grain.convert("RGB"), offset=-_GRAIN // 2)
