"""A contact sheet: each file's pictures as the model gets them, with tile borders and times."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from tandem_core.errors import StartupError

_COLUMNS = 8
_CELL = 160
_GAP = 8
_LINE = 22

Picture = tuple[Image.Image, str]  # A thumbnail and its label.


def thumbnail_of(image: Image.Image, tiles: Sequence[tuple[int, ...]]) -> Image.Image:
    scale = (3 * _CELL if tiles else _CELL) / max(image.size)
    thumbnail = image.resize((round(image.width * scale) or 1, round(image.height * scale) or 1))
    for box in tiles:
        ImageDraw.Draw(thumbnail).rectangle([edge * scale for edge in box], outline="white")
    return thumbnail


class ContactSheet:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() != ".png":  # Other formats limit the height.
            raise StartupError(f"--sheet must end in .png, and {path} does not.")
        self._path = path
        self._sections: list[tuple[str, Sequence[Picture]]] = []

    def add(self, title: str, pictures: Sequence[Picture]) -> None:
        self._sections.append((title, pictures))

    def save(self) -> None:
        texts: list[tuple[int, int, str]] = []
        placed: list[tuple[int, int, Image.Image]] = []
        top = _GAP
        for title, pictures in self._sections:
            texts.append((_GAP, top, title))
            top += _LINE
            for first in range(0, len(pictures), _COLUMNS):
                row = pictures[first : first + _COLUMNS]
                for column, (thumbnail, label) in enumerate(row):
                    left = _GAP + column * (_CELL + _GAP)
                    placed.append((left, top, thumbnail))
                    texts.append((left, top + thumbnail.height + 2, label))
                thumbnail, label = row[0]
                top += thumbnail.height + (_LINE if label else _GAP)
            top += _GAP

        sheet = Image.new("RGB", (_GAP + _COLUMNS * (_CELL + _GAP), top), "whitesmoke")
        for left, top, thumbnail in placed:
            sheet.paste(thumbnail, (left, top))
        draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
        for left, top, text in texts:
            draw.text((left, top), text, "black", font)
        sheet.save(self._path)
