"""Recipes for the tower's pixels. A handle is the hash of one, so no setting can be left out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tandem_encoder.media import reader
from tandem_encoder.media.types import Colour, Frame, MediaFile, MediaProbe, Size

Pixels = NDArray[np.uint8]  # [frames, height, width, RGB]


@dataclass(frozen=True, slots=True)
class View:
    # One frame, or several that the tower takes together. A frame may repeat to fill a pair.
    frames: tuple[Frame, ...]
    # Resized to each in turn, since a model expects the very pixels that its processor makes.
    sizes: tuple[Size, ...]
    resample: Image.Resampling
    crop: tuple[int, int, int, int] | None = None

    @property
    def identity(self) -> object:
        return [frame.key for frame in self.frames], self.sizes, int(self.resample), self.crop


def render(
    file: MediaFile, probe: MediaProbe, background: Colour, views: Sequence[View]
) -> list[Pixels]:
    """Runs in a media worker. Each frame is decoded once, and held at full size only briefly."""
    frames = sorted({frame for view in views for frame in view.frames}, key=lambda f: f.time_s)
    pixels: dict[tuple[View, Frame], NDArray[np.uint8]] = {}
    pictures = reader.read_frames(file, probe, frames, background)
    for frame, picture in zip(frames, pictures, strict=True):
        resized: dict[object, Image.Image] = {}  # Tiles of one picture share their resizing.
        for view in (view for view in views if frame in view.frames):
            current = picture
            for step, size in enumerate(view.sizes, start=1):
                key = view.sizes[:step], view.resample
                if key not in resized:
                    resized[key] = current.resize(size, view.resample)
                current = resized[key]
            pixels[view, frame] = np.asarray(current.crop(view.crop))
    return [np.stack([pixels[view, frame] for frame in view.frames]) for view in views]
