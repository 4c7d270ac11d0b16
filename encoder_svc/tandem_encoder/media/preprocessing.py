"""Decodes, resizes and crops frames into the tower's input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tandem_encoder.media import reader
from tandem_encoder.media.types import Colour, Frame, MediaFile, MediaProbe, Size

Pixels = NDArray[np.uint8]  # [frames, height, width, RGB]
Masks = NDArray[np.bool_]  # [units, rows, columns] of cells. True if the cell runs.

FRAMES_PER_BATCH = 8  # Bounds the memory and the time of one call to a media worker.


@dataclass(frozen=True, slots=True)
class PixelSpec:
    """How to make the pixels of one tile, image or frame pair."""

    # One frame, or several that the tower takes together. A frame may repeat to fill a pair.
    frames: tuple[Frame, ...]
    # The frame is resized to each size in order, to get exactly the pixels of the HF processor.
    sizes: tuple[Size, ...]
    resample: Image.Resampling
    crop: tuple[int, int, int, int] | None = None

    @property
    def identity(self) -> object:
        """Its repr is hashed into the unit's handle, so it must cover every field."""
        return [frame.key for frame in self.frames], self.sizes, int(self.resample), self.crop


def preprocess(
    file: MediaFile, probe: MediaProbe, background: Colour, specs: Sequence[PixelSpec]
) -> list[Pixels]:
    """Runs in a media worker. Each frame is decoded once, and held at full size only briefly."""
    frames = sorted({frame for spec in specs for frame in spec.frames}, key=lambda f: f.time_s)
    pixels: dict[tuple[PixelSpec, Frame], NDArray[np.uint8]] = {}
    pictures = reader.read_frames(file, probe, frames, background)
    for frame, picture in zip(frames, pictures, strict=True):
        resized: dict[object, Image.Image] = {}  # The tiles of a picture share one resize.
        for spec in specs:
            if frame not in spec.frames:
                continue
            current = picture
            for step, size in enumerate(spec.sizes, start=1):
                key = spec.sizes[:step], spec.resample
                if key not in resized:
                    resized[key] = current.resize(size, spec.resample)
                current = resized[key]
            pixels[spec, frame] = np.asarray(current.crop(spec.crop))
    return [np.stack([pixels[spec, frame] for frame in spec.frames]) for spec in specs]


def preprocess_cells(
    file: MediaFile,
    probe: MediaProbe,
    background: Colour,
    specs: Sequence[PixelSpec],
    masks: Masks,
    cell: int,
) -> Pixels:
    """Like `preprocess`, but returns only the cells that run, one below another."""
    return cut_cells(preprocess(file, probe, background, specs), masks, cell)


def cut_cells(units: Sequence[Pixels], masks: Masks, cell: int) -> Pixels:
    _, rows, columns = masks.shape
    parts = []
    for pixels, mask in zip(units, masks, strict=True):
        cells = pixels[:, : rows * cell, : columns * cell].reshape(-1, rows, cell, columns, cell, 3)
        parts.append(cells.swapaxes(2, 3)[:, mask].reshape(len(pixels), -1, cell, 3))
    return np.concatenate(parts, axis=1)


def in_batches(specs: Sequence[PixelSpec]) -> Iterator[Sequence[PixelSpec]]:
    """Splits the units of one video."""
    count = max(1, FRAMES_PER_BATCH // len(specs[0].frames))
    return (specs[first : first + count] for first in range(0, len(specs), count))
