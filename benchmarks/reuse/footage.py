"""Finds the recordings and photos. docs/performance.md says where each comes from."""

from collections.abc import Sequence
from pathlib import Path

import av
from PIL import Image


def find(folder: Path, name: str) -> Path:
    for path in folder.rglob(name):
        return path
    raise SystemExit(f"{name} is not in {folder} or its subfolders.")


def frames_at(path: Path, times_s: Sequence[float]) -> list[Image.Image]:
    frames: list[Image.Image] = []
    with av.open(path) as container:
        for frame in container.decode(video=0):
            if frame.time >= times_s[len(frames)]:
                frames.append(frame.to_image())
                if len(frames) == len(times_s):
                    break
    return frames
