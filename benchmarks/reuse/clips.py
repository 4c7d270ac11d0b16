"""Clips whose first frame cannot answer their questions.

The answers about real people are model-labelled, from the frames. The others follow from what is
pasted in. An answer is right if one of its words starts with a match of the pattern.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.reuse.footage import find, frames_at

Questions = Mapping[str, str]


@dataclass(frozen=True)
class Thing:
    """A photo's file, a word on a sign, or a ball."""

    name: str
    colour: str = ""

    @property
    def questions(self) -> Questions:
        if self.name in _PHOTOS:
            return _PHOTOS[self.name]
        if self.name == "ball":
            return {
                "What color is the ball?": self.colour,
                "What color is the circle?": self.colour,
            }
        what = "number" if self.name.isdigit() else "word"
        return {
            f"What {what} is written on the sign?": self.name,
            "What text appears in the video?": self.name,
            "What color is the sign?": self.colour,
        }

    def draw(self, folder: Path, height: int) -> Image.Image:
        if self.name in _PHOTOS:
            photo = Image.open(find(folder, self.name)).convert("RGBA")
            return photo.resize((height * photo.width // photo.height, height))
        if self.name == "ball":
            ball = Image.new("RGBA", (height, height))
            ImageDraw.Draw(ball).ellipse((0, 0, height - 1, height - 1), self.colour)
            return ball
        font = ImageFont.load_default(height * 0.75)
        sign = Image.new(
            "RGBA", (int(font.getlength(self.name)) + height // 2, height), self.colour
        )
        ink = "black" if self.colour in ("yellow", "orange") else "white"
        ImageDraw.Draw(sign).text((sign.width / 2, height / 2), self.name, ink, font, "mm")
        return sign


@dataclass(frozen=True)
class Clip:
    kind: str
    file: str
    times_s: tuple[float, float]
    questions: Questions
    frames: int = 4
    thing: Thing | None = None
    height: float = 0  # The thing's, as a share of the frame's.
    corner: tuple[float, float] = (0, 0)
    opacities: Sequence[float] = ()  # In each frame.

    def __str__(self) -> str:
        thing = f", {self.thing.colour} {self.thing.name}" if self.thing else ""
        return f"{self.kind}: {self.file} from {self.times_s[0]:g} s{thing}"

    def draw(self, folder: Path) -> list[Image.Image]:
        frames = frames_at(find(folder, self.file), list(np.linspace(*self.times_s, self.frames)))
        if self.thing:
            width, height = frames[0].size
            thing = self.thing.draw(folder, round(self.height * height))
            corner = round(self.corner[0] * width), round(self.corner[1] * height)
            for frame, opacity in zip(frames, self.opacities, strict=True):
                mask = (np.asarray(thing.getchannel("A")) * opacity).astype(np.uint8)
                frame.paste(thing, corner, Image.fromarray(mask))
        return frames


_PHOTOS = {
    "chelsea.png": {"What animal appears in the video?": "cat", "Which pet is shown?": "cat"},
    "coffee.png": {
        "What drink appears in the video?": "coffee|espresso",
        "What is under the cup?": "saucer|plate",
    },
    "astronaut.png": {
        "What is the job of the woman in the photo?": "astronaut|space|nasa",
        "What color is the suit of the woman in the photo?": "orange",
    },
    "camera.png": {"What is the man in the black and white photo using?": "camera|tripod"},
}
# The share of the frame's height for a photo and for another thing, and the opacity in each frame.
_PASTES = {
    "pasted": (0.42, 0.16, [0, 1, 1, 0]),
    "small": (0.2, 0.07, [0, 0, 1, 1]),
    "fading": (0.42, 0.16, np.linspace(0, 1, 10)),
    "late": (0.42, 0.16, [0] * 12 + [1] * 4),
}


def _pasted(kind: str, scene: tuple[str, float, float, float, float], *what: str) -> Clip:
    (file, start_s, step_s, left, top), thing = scene, Thing(*what)
    photo_height, other_height, opacities = _PASTES[kind]
    times_s = start_s, start_s + step_s * (len(opacities) - 1)
    height = photo_height if thing.name in _PHOTOS else other_height
    where = height, (left, top), list(opacities)
    return Clip(kind, file, times_s, thing.questions, len(opacities), thing, *where)


def _person(times_s: tuple[float, float], who: str, hair: str, top: str, frames: int = 4) -> Clip:
    questions = {
        "Is the person a man or a woman?": who,
        "What color is the person's hair?": hair,
        "What color is the person's top?": top,
        "Describe the video in one sentence.": f"{who}|person",
    }
    return Clip("person", "room.mp4", times_s, questions, frames)


def _fall(file: str, end_s: float) -> Clip:
    lying = "lying|lies|laying|lays|fall|fell|sleep"
    questions = {"What is the person doing at the end?": lying, "What happens to the man?": lying}
    return Clip("person", file, (0, end_s), questions)


def _hand(times_s: tuple[float, float]) -> Clip:
    questions = {
        "What color is the person's sleeve?": "red|maroon",
        "Describe the video in one sentence.": "hand|person",
    }
    return Clip("person", "table.mp4", times_s, questions)


# A file, the first frame's time, the time between frames, and where a thing's corner goes.
_ROOM, _BUSY_ROOM = ("room.mp4", 0, 0.5, 0.13, 0.1), ("room.mp4", 25, 1, 0.07, 0.52)
_TABLE, _SQUARE = ("table.mp4", 17.9, 0.25, 0.21, 0.17), ("vtest.avi", 5, 1, 0.1, 0.55)
_LATER_ROOM, _LATER_SQUARE = ("room.mp4", 96, 1, 0.11, 0.27), ("vtest.avi", 50, 1, 0.37, 0.53)
_BLUE_ROOM = "s1_adl_16.mp4", 0, 0.2, 0.56, 0.35
_BEDROOM = "s3_adl_15.mp4", 0, 0.4, 0.45, 0.55
_WOMAN, _MAN, _GREY, _DARK = "woman|girl", r"man\b|male", "gr[ae]y", "black|dark"

# The settings were chosen on the first set, and then checked on the second.
SETS = {
    "tuning": [
        _person((5, 11), _WOMAN, "blond|brown", _GREY),
        _person((21, 30), _MAN, _DARK, _DARK),
        _person((45, 60), _WOMAN, "blond|brown", _DARK, frames=16),
        _hand((21.9, 23.4)),
        _fall("s3_fall_16.mp4", 5.5),
        _fall("s1_fall_13.mp4", 4),
        _pasted("pasted", _ROOM, "chelsea.png"),
        _pasted("pasted", _TABLE, "astronaut.png"),
        _pasted("pasted", _SQUARE, "coffee.png"),
        _pasted("pasted", _BUSY_ROOM, "STOP", "green"),
        _pasted("pasted", _TABLE, "47", "yellow"),
        _pasted("pasted", _SQUARE, "ball", "purple"),
        _pasted("small", _ROOM, "LEMON", "red"),
        _pasted("small", _SQUARE, "583", "blue"),
        _pasted("small", _TABLE, "ball", "green"),
        _pasted("small", _BUSY_ROOM, "ball", "yellow"),
        _pasted("small", _TABLE, "chelsea.png"),
        _pasted("small", _ROOM, "coffee.png"),
        _pasted("fading", _TABLE, "RIVER", "purple"),
        _pasted("fading", _BUSY_ROOM, "chelsea.png"),
        _pasted("fading", _ROOM, "ball", "orange"),
        _pasted("late", _BUSY_ROOM, "TIGER", "blue"),
    ],
    "held out": [
        _person((73, 82), _MAN, _DARK, _DARK),
        _person((91, 100), _WOMAN, _DARK, _GREY),
        _person((121, 133), _MAN, f"{_DARK}|brown", f"{_GREY}|purple", frames=16),
        _hand((29.9, 31.4)),
        _fall("s3_fall_20.mp4", 5.5),
        _fall("s3_fall_01.mp4", 3.5),
        _pasted("pasted", _BLUE_ROOM, "chelsea.png"),
        _pasted("pasted", _LATER_ROOM, "coffee.png"),
        _pasted("pasted", _BEDROOM, "astronaut.png"),
        _pasted("pasted", _LATER_SQUARE, "camera.png"),
        _pasted("pasted", _LATER_SQUARE, "MILK", "orange"),
        _pasted("pasted", _BEDROOM, "926", "purple"),
        _pasted("pasted", _BLUE_ROOM, "ball", "yellow"),
        _pasted("small", _LATER_ROOM, "CLOUD", "green"),
        _pasted("small", _BLUE_ROOM, "31", "red"),
        _pasted("small", _BEDROOM, "PIANO", "yellow"),
        _pasted("small", _LATER_ROOM, "ball", "purple"),
        _pasted("small", _LATER_SQUARE, "ball", "orange"),
        _pasted("small", _LATER_ROOM, "astronaut.png"),
        _pasted("fading", _BLUE_ROOM, "HONEY", "green"),
        _pasted("fading", _LATER_SQUARE, "chelsea.png"),
        _pasted("fading", _BEDROOM, "coffee.png"),
        _pasted("late", _LATER_ROOM, "742", "red"),
    ],
}
