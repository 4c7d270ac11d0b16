"""Drawn media, and chat messages that carry it."""

import base64
import random

from PIL import Image, ImageDraw

from tests.support.media.drawing import encoded, film


def scene(seed=0, size=(320, 240)):
    """A few coloured shapes. Every seed gives another picture."""
    rng = random.Random(seed)
    picture = Image.new("RGB", size, rng.choice(["skyblue", "wheat", "white", "lightgreen"]))
    draw = ImageDraw.Draw(picture)
    for shape in (draw.ellipse, draw.rectangle, draw.ellipse):
        left, top = rng.randrange(size[0]), rng.randrange(size[1])
        reach = min(size) / 4
        colour = tuple(rng.randrange(256) for _ in range(3))
        shape([left - reach, top - reach, left + reach, top + reach], colour)
    return picture


def clip(seed=0, frames=20, rate=10, size=(96, 64)):
    return film([scene((seed << 16) + frame, size) for frame in range(frames)], rate=rate)


def data_url(data, label="application/octet-stream"):
    return f"data:{label};base64,{base64.b64encode(data).decode()}"


def image(picture, **options):
    data = picture if isinstance(picture, bytes) else encoded(picture, "PNG")
    return {"type": "image_url", "image_url": {"url": data_url(data), **options}}


def video(data, **options):
    return {"type": "video_url", "video_url": {"url": data_url(data), **options}}


def sampled(jpegs, **options):
    url = "data:video/jpeg;base64," + ",".join(base64.b64encode(each).decode() for each in jpegs)
    return {"type": "video_url", "video_url": {"url": url, **options}}


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


def assistant(text):
    return {"role": "assistant", "content": text}


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}
