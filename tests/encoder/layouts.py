"""Families with their published settings, and media that is never decoded."""

import functools
import json
import tempfile
from pathlib import Path

from tandem_core.api.media_options import from_names
from tandem_core.model.checkpoint import Checkpoint
from tandem_encoder.families.registry import family_of
from tandem_encoder.media.types import Frame, MediaProbe

IMAGE_ID, VIDEO_ID = 7, 8


def family_with(config, **files):
    """Each of `files` is written as NAME.json."""
    defaults = {"hidden_size": 64, "vision_config": {}}
    ids = {"image_token_id": IMAGE_ID, "video_token_id": VIDEO_ID}
    with tempfile.TemporaryDirectory() as folder:
        for name, content in {"config": defaults | ids | config, **files}.items():
            Path(folder, f"{name}.json").write_text(json.dumps(content))
        return family_of(Checkpoint(Path(folder)))


@functools.cache
def family(model_type):
    return family_with({"model_type": model_type})


def photo(width=896, height=504):
    return MediaProbe("image", width, height, None, (Frame(0, 0.0),))


def movie(frames, width=896, height=504, duration_s=10.0):
    """`frames` is their times, or a count that is spread over the duration."""
    if isinstance(frames, int):
        frames = [duration_s * number / frames for number in range(frames)]
    return MediaProbe(
        "video", width, height, duration_s, tuple(map(Frame, range(len(frames)), frames))
    )


def resolution_candidates(model, probe, **options):
    if isinstance(model, str):
        model = family(model)
    return model.resolution_candidates(probe, from_names(options))


def first_layout(model, probe, **options):
    return resolution_candidates(model, probe, **options)[0].build_layout()


def size_of(model, probe, **options):
    return first_layout(model, probe, **options).sizes[-1]


def prompt_text(layout):
    return "".join(s if isinstance(s, str) else f"[{s.rows}]" for s in layout.segments)
