from itertools import pairwise

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import (
    GotOcr2ImageProcessorPil,
    get_optimal_tiled_canvas,
)

from tandem_core.errors import InvalidRequest, StartupError
from tandem_encoder.media.preprocessing import preprocess
from tests.encoder.layouts import (
    family_with,
    first_layout,
    movie,
    photo,
    prompt_text,
    resolution_candidates,
    size_of,
)
from tests.support.media.drawing import WHITE, Upload, encoded
from tests.support.messages import scene

TILE_PIXELS = 448**2
ORIGINAL = {
    "model_type": "internvl_chat",
    "force_image_size": 448,
    "dynamic_image_size": True,
    "max_dynamic_patch": 12,
    "use_thumbnail": True,
}


def original(**config):
    return family_with(ORIGINAL | config, added_tokens={"<IMG_CONTEXT>": 9})


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(1, 12), st.integers(0, 28))
@example(633, 633, 1, 11)  # Either side of a tie.
@example(634, 634, 1, 11)
def test_grids_are_the_processors_and_candidates_cost_what_they_say(width, height, least, more):
    bounds = {"min_dynamic_patch": least, "max_dynamic_patch": least + more}
    candidates = resolution_candidates("internvl", photo(width, height), **bounds)
    columns, rows = get_optimal_tiled_canvas((height, width), (448, 448), least, least + more)
    assert candidates[0].build_layout().sizes == ((448 * columns, 448 * rows),)
    assert all(upper.rows > lower.rows for upper, lower in pairwise(candidates))
    assert all(each.rows == each.build_layout().rows for each in candidates)
    assert candidates[-1].rows == 256 * (least + (least > 1))


@pytest.mark.parametrize("size", [(896, 504), (100, 700), (300, 300), (1, 1)])
def test_tiles_have_the_very_pixels_that_transformers_makes(tmp_path, size):
    picture = scene(size[0], size)
    upload = Upload(tmp_path / "upload", encoded(picture, "PNG"))
    probe = upload.probe()
    specs = [unit.pixel_spec for unit in first_layout("internvl", probe).units]
    ours = np.concatenate(preprocess(upload.file, probe, WHITE, specs))
    processor = GotOcr2ImageProcessorPil(size={"height": 448, "width": 448}, crop_to_patches=True)
    theirs = processor([picture], do_rescale=False, do_normalize=False)["pixel_values"]
    assert np.array_equal(ours.transpose(0, 3, 1, 2), theirs)


@pytest.mark.parametrize(
    ("config", "options", "units"),
    [
        ({}, {}, 13),
        ({"use_thumbnail": False}, {}, 12),
        ({"dynamic_image_size": False}, {}, 1),
        ({"dynamic_image_size": False}, {"max_dynamic_patch": 6}, 7),
        ({"min_dynamic_patch": 4}, {"detail": "low"}, 1),
        ({}, {"max_dynamic_patch": 48}, 49),
        ({}, {"max_pixels": 7 * TILE_PIXELS}, 7),
        ({}, {"max_pixels": 99 * TILE_PIXELS}, 13),
        ({}, {"min_pixels": 13 * TILE_PIXELS}, 21),
    ],
)
def test_settings_and_options_bound_the_tiles(config, options, units):
    assert len(first_layout(original(**config), photo(4000, 3000), **options).units) == units


@pytest.mark.parametrize(
    ("probe", "options", "words"),
    [
        (photo(), {"longest_edge": 896}, "no shortest_edge or longest_edge"),
        (photo(), {"max_pixels": 1000}, "max_pixels=1000.*448x448"),
        (photo(), {"detail": "low", "min_dynamic_patch": 2}, "min_dynamic_patch=2, detail=low"),
        (photo(), {"max_dynamic_patch": 2**31 - 1}, "max_dynamic_patch must be at most 128"),
        (photo(), {"min_pixels": 2**62}, "min_pixels.*1 to 128 tiles"),
        (movie(4), {"max_pixels": TILE_PIXELS - 1}, "max_pixels.*1 tile of"),
        (movie(4), {"min_pixels": TILE_PIXELS + 1}, "min_pixels.*1 tile of"),
    ],
)
def test_bounds_that_no_grid_meets_are_refused_by_name(probe, options, words):
    with pytest.raises(InvalidRequest, match=words):
        resolution_candidates("internvl", probe, **options)


def test_the_layout_ends_an_items_line_unless_the_template_does():
    frames = "Frame1: <img>[256]</img>\nFrame2: <img>[256]</img>"
    assert prompt_text(first_layout(original(), photo())) == "<img>[256][256][256]</img>\n"
    assert prompt_text(first_layout(original(), movie(2))) == f"{frames}\n"
    assert size_of(original(), movie(2)) == (448, 448)

    converted = family_with({"model_type": "internvl"}, added_tokens={"<video>": 3})
    video = first_layout(converted, movie(2))
    assert (prompt_text(video), video.slot.marker) == (frames, "<video>")
    # If <video> is not a special token, a user's text could be mistaken for it.
    assert first_layout("internvl", movie(2)).slot is None


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens": {"<IMG_CONTEXT>": 92}},
        {"tokenizer_config": {"added_tokens_decoder": {"92": {"content": "<IMG_CONTEXT>"}}}},
        {"tokenizer": {"added_tokens": [{"id": 92, "content": "<IMG_CONTEXT>"}]}},
    ],
)
def test_the_original_formats_placeholder_comes_from_its_tokenizer(files):
    assert family_with(ORIGINAL, **files).placeholder_token_id(photo()) == 92


def test_settings_that_cannot_be_served_are_named():
    with pytest.raises(StartupError, match="no <IMG_CONTEXT>"):
        family_with(ORIGINAL)
    with pytest.raises(StartupError, match=r"vision_feature_layer \[-2, -1\]"):
        family_with({"model_type": "internvl", "vision_feature_layer": [-2, -1]})
