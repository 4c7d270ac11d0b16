"""Draws what a fixed camera sees."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIZE = (768, 432)
TIMES = ("2026-12-31 23:59:59", "2027-01-01 00:00:00", "2027-01-11 11:11:11", "2027-08-08 08:48:08")


def room(*, person=None, light=1.0, noise=0.0, seed=0, clock=None, size=SIZE):
    """`person` is a box, in pixels of SIZE. `clock` is its text, its place and its height."""
    picture = Image.new("RGB", SIZE, (190, 195, 205))
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 280, *SIZE), (160, 100, 50))
    draw.rectangle((520, 90, 600, 280), (90, 70, 60))
    for x in range(0, SIZE[0], 24):
        draw.line((x, 280, 2 * x - 384, SIZE[1]), (130, 80, 40), 2)
    if person:
        draw.ellipse(person, (40, 40, 60))
    if noise or light != 1:
        grain = np.random.default_rng(seed).standard_normal((*SIZE[::-1], 1), np.float32)
        values = np.asarray(picture, np.float32) * light + grain * noise
        picture = Image.fromarray(values.clip(0, 255).astype(np.uint8))
    if clock:
        text, place, height = clock
        font = ImageFont.load_default(height)
        ImageDraw.Draw(picture).text(
            place, text, "white", font, stroke_width=1, stroke_fill="black"
        )
    return picture.resize(size)


def story(seconds, rate=5):
    """In each second, `.` is the empty room, `p` a person, `l` leaving and `e` entering."""
    empty, person = (room(person=box, size=(192, 108)) for box in (None, (300, 150, 360, 350)))
    halves = {
        ".": (empty, empty),
        "p": (person, person),
        "l": (person, empty),
        "e": (empty, person),
    }
    return [halves[second][2 * tick >= rate] for second in seconds for tick in range(rate)]
