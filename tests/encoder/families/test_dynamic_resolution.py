"""Qwen's and GLM's layouts."""

import math
from itertools import pairwise
from types import MethodType, SimpleNamespace

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from transformers.models.glm4v.image_processing_pil_glm4v import smart_resize as clip_resize
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLModel
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VLModel
from transformers.video_utils import VideoMetadata

from tandem_core.errors import InvalidMedia, InvalidRequest, MediaTooLarge
from tests.encoder.layouts import (
    IMAGE_ID,
    VIDEO_ID,
    family,
    family_with,
    first_layout,
    movie,
    photo,
    prompt_text,
    resolution_candidates,
    size_of,
)

MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v", "glm4v_moe")
SIDES = st.one_of(st.integers(1, 100), st.integers(1, 2000), st.integers(1, 12000))
repeatably = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@repeatably
@given(SIDES, SIDES, st.integers(1, 600))
@example(42, 70, 1)  # round() takes a half to the even number.
@example(200, 1, 3)
@example(896, 504, 50)
def test_sizes_are_the_processors(width, height, frames):
    assume(max(width, height) <= 200 * min(width, height))
    image, video, even = photo(width, height), movie(frames, width, height), max(2, frames)
    for model, probe, theirs in (
        ("qwen2_vl", image, smart_resize(height, width, 28, 3136, 12845056)),
        ("qwen2_vl", video, smart_resize(height, width, 28, 3136, 12845056)),
        ("qwen3_vl", image, smart_resize(height, width, 32, 65536, 16777216)),
        ("qwen3_vl", video, clip_resize(even, height, width, 2, 32, 4096, 25165824)),
        ("glm4v", image, clip_resize(2, height, width, 2, 28, 12544, 9633792)),
        ("glm4v", video, clip_resize(even, height, width, 2, 28, 12544, 47040000)),
    ):
        rows = math.prod(theirs) // (32 if model == "qwen3_vl" else 28) ** 2
        assert resolution_candidates(model, probe)[0].rows == rows * -(-len(probe.frames) // 2)
        if probe is image:
            assert size_of(model, probe) == theirs[::-1]


@repeatably
@given(st.sampled_from(MODELS), SIDES, SIDES, st.integers(0, 5), st.integers(32, 900), st.data())
def test_every_candidate_keeps_the_bounds_and_costs_what_it_says(
    model, width, height, frames, side, data
):
    assume(max(width, height) <= 200 * min(width, height))
    probe = movie(frames, width, height) if frames else photo(width, height)
    most, least = side**2, data.draw(st.none() | st.integers(1, side**2))
    candidates = resolution_candidates(model, probe, min_pixels=least, max_pixels=most)
    assert all(upper.rows > lower.rows for upper, lower in pairwise(candidates))
    for candidate in (candidates[0], candidates[len(candidates) // 2], candidates[-1]):
        layout = candidate.build_layout()
        area = math.prod(layout.sizes[-1])
        assert layout.rows == candidate.rows and area <= most
        assert candidate is candidates[0] or area >= (least or 0)
    if not least:
        assert all(unit.rows == 1 for unit in candidates[-1].build_layout().units)


@repeatably
@given(SIDES, SIDES, st.integers(4, 300), st.integers(0, 2000))
def test_bounds_give_the_processors_size_unless_that_passes_max_pixels(width, height, cells, more):
    assume(max(width, height) <= 200 * min(width, height))
    least, most = cells * 784, (cells + more) * 784
    theirs = smart_resize(height, width, 28, least, most)[::-1]
    ours = size_of("qwen2_vl", photo(width, height), min_pixels=least, max_pixels=most)
    assert ours == theirs or math.prod(ours) <= most < math.prod(theirs)


@pytest.mark.parametrize("edges", [(4096, 500_000), (9_000_000, 20_000_000)])
def test_the_edges_mean_what_they_mean_to_the_processor(edges):
    options = dict(zip(("shortest_edge", "longest_edge"), edges, strict=True))
    image, video = photo(896, 504), movie(8, 896, 504)
    for model, probe, theirs in (
        ("qwen2_vl", video, smart_resize(504, 896, 28, *edges)),
        ("qwen3_vl", image, smart_resize(504, 896, 32, *edges)),
        ("qwen3_vl", video, clip_resize(8, 504, 896, 2, 32, *edges)),
        ("glm4v", image, clip_resize(2, 504, 896, 2, 28, *edges)),
    ):
        assert size_of(model, probe, **options) == theirs[::-1]


@pytest.mark.parametrize(
    ("model", "probe", "options", "size"),
    [
        ("qwen2_vl", photo(), {"detail": "high"}, (896, 504)),
        ("qwen2_vl", photo(), {"detail": "low"}, (588, 336)),
        ("qwen2_vl", photo(140, 56), {"detail": "low"}, (140, 56)),
        ("qwen2_vl", photo(), {"detail": "low", "max_pixels": 10**7}, (588, 336)),
        ("qwen2_vl", photo(), {"min_pixels": 10**6}, (1344, 756)),
        # Past the checkpoint's bounds, on either side.
        ("qwen2_vl", photo(5600, 5600), {"max_pixels": 10**8}, (5600, 5600)),
        ("qwen2_vl", photo(5600, 5600), {"min_pixels": 2 * 10**7}, (4480, 4480)),
        ("qwen3_vl", photo(64, 64), {"max_pixels": 128**2}, (128, 128)),
        ("qwen3_vl", photo(64, 64), {"min_pixels": 1}, (64, 64)),
        # For each frame, though these checkpoints' own bounds are for a clip.
        ("glm4v", photo(), {"max_pixels": 448 * 252}, (448, 252)),
        ("glm4v", movie(9), {"max_pixels": 448 * 252}, (448, 252)),
        ("qwen3_vl", movie(9, 64, 64), {"min_pixels": 128**2}, (128, 128)),
    ],
)
def test_options_set_the_size(model, probe, options, size):
    assert size_of(model, probe, **options) == size


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("probe", "options", "kind", "words"),
    [
        (photo(), {"max_dynamic_patch": 4}, InvalidRequest, "max_dynamic_patch.*Use max_pixels"),
        (photo(), {"min_dynamic_patch": 1}, InvalidRequest, "min_dynamic_patch.*Use min_pixels"),
        (movie(4), {"max_pixels": 700}, InvalidRequest, "max_pixels=700.*squares of"),
        (photo(), {"detail": "low", "min_pixels": 10**6}, InvalidRequest, "min_pixels.*detail=low"),
        (photo(), {"min_pixels": 2**62}, MediaTooLarge, "min_pixels.*--max-media-pixels"),
        (photo(), {"longest_edge": 1024}, InvalidRequest, "1024.*both are areas"),
        (photo(), {"shortest_edge": 2**62, "longest_edge": 2**62}, MediaTooLarge, "shortest_edge"),
        (photo(2010, 10), {}, InvalidMedia, "2010x10.*200 times"),
        (movie(2, 10, 2010), {}, InvalidMedia, "10x2010.*200 times"),
    ],
)
def test_what_a_model_cannot_do_is_refused_by_name(model, probe, options, kind, words):
    with pytest.raises(kind, match=words):
        resolution_candidates(model, probe, **options)


@pytest.mark.parametrize(
    "files",
    [
        {"preprocessor_config": {"max_pixels": 3136, "size": {"longest_edge": 10**7}}},
        {"preprocessor_config": {"size": {"min_pixels": 784, "max_pixels": 3136}}},
        {"preprocessor_config": {"max_pixels": None, "size": {"longest_edge": 3136}}},
        {"processor_config": {"image_processor": {"size": {"longest_edge": 3136}}}},
    ],
)
def test_each_spelling_of_a_checkpoints_bounds_is_read(files):
    model = family_with({"model_type": "qwen2_vl"}, **files)
    assert size_of(model, photo(560, 560)) == size_of(model, movie(2, 560, 560)) == (56, 56)


@pytest.mark.parametrize("is_nested", [False, True])
def test_videos_have_bounds_of_their_own(is_nested):
    own = {"size": {"shortest_edge": 1, "longest_edge": 4 * 64**2}}
    nested = {"processor_config": {"video_processor": own}}
    files = nested if is_nested else {"video_preprocessor_config": own}
    model = family_with({"model_type": "qwen3_vl"}, **files)
    assert size_of(model, movie(4, 640, 640)) == (64, 64)
    assert size_of(model, photo(640, 640)) == (640, 640)


@pytest.mark.parametrize(
    ("model", "text", "placeholder"),
    [
        ("qwen2_5_vl", "S[6][6]E", VIDEO_ID),
        ("qwen3_vl", "<1.4 seconds>S[6]E<11.9 seconds>S[6]E", VIDEO_ID),
        ("glm4v", "<|begin_of_video|>B[6]F0B[6]F11<|end_of_video|>", IMAGE_ID),
    ],
)
def test_an_odd_clip_repeats_its_last_frame_and_is_written_with_its_times(model, text, placeholder):
    probe = movie([0.9, 1.9, 11.9], 90, 60, duration_s=12)
    layout = first_layout(model, probe, min_pixels=1)
    markers = {"S": "vision_start", "E": "vision_end", "B": "begin_of_image", "F": "end_of_image"}
    assert prompt_text(layout) == text.translate({ord(k): f"<|{v}|>" for k, v in markers.items()})
    assert [[f.key for f in unit.pixel_spec.frames] for unit in layout.units] == [[0, 1], [2, 2]]
    assert family(model).placeholder_token_id(probe) == placeholder


def test_glm_4_6v_writes_times_as_its_own_processor_does():
    later = {"processor_class": "Glm46VProcessor"}
    model = family_with({"model_type": "glm4v_moe"}, preprocessor_config=later)
    layout = first_layout(model, movie([11.94], 90, 60, duration_s=12))
    assert prompt_text(layout).endswith("<|end_of_image|>11.9 seconds<|end_of_video|>")


def positions_of(layout):
    """The M-RoPE positions of the layout's rows, and of one token after them."""
    positions, origin = [], 0
    for unit in layout.units:
        positions += (torch.tensor(unit.positions).view(-1, 3) + origin).tolist()
        origin += unit.advance
    return [*positions, [origin] * 3]


@repeatably
@given(st.integers(1, 3000), st.integers(1, 64), st.sampled_from([1, 10, 24, 25, 30]), st.data())
def test_positions_in_a_clip_are_transformers(total, taken, fps, data):
    taken, (height, width) = min(taken, total), data.draw(st.tuples(*[st.integers(2, 5)] * 2))
    probe = movie(taken, 28 * width, 28 * height, duration_s=total / fps)
    metadata = VideoMetadata(total, fps, frames_indices=list(range(taken)))
    pairs = -(-taken // 2)
    types = torch.tensor([[2] * (pairs * height * width) + [0]])
    for model, theirs in (("qwen2_vl", Qwen2VLModel), ("qwen2_5_vl", Qwen2_5_VLModel)):
        vision = SimpleNamespace(spatial_merge_size=2, tokens_per_second=4)
        stand_in = SimpleNamespace(config=SimpleNamespace(vision_config=vision))
        stand_in.get_vision_position_ids = MethodType(theirs.get_vision_position_ids, stand_in)
        wanted, _ = theirs.get_rope_index(
            stand_in,
            input_ids=types,
            mm_token_type_ids=types,
            video_grid_thw=torch.tensor([[pairs, 2 * height, 2 * width]]),
            second_per_grid_ts=torch.tensor([2 / metadata.sampled_fps]),
        )
        assert positions_of(first_layout(model, probe)) == wanted[:, 0].T.tolist()


@pytest.mark.parametrize(
    ("times_s", "options", "places"),
    [
        ([50], {}, [0]),
        ([20, 21, 22, 23, 24, 25], {"start_s": 20, "end_s": 26}, [0, 8, 16]),
        ([94, 95, 96, 97, 98, 99], {"start_s": 94, "end_s": 500}, [0, 8, 16]),
        ([10.1, 11, 12.6, 13, 80.1], {"sampling": "keyframes"}, [0, 10, 280]),
        ([10.1, 11, 12.6, 13, 80.1], {"sampling": "motion"}, [0, 10, 280]),
    ],
)
def test_qwen25_keeps_real_time_in_a_window_and_between_uneven_frames(times_s, options, places):
    units = first_layout("qwen2_5_vl", movie(times_s, duration_s=100), **options).units
    assert [unit.positions[0] for unit in units] == places


def test_a_clip_too_long_to_place_is_refused():
    with pytest.raises(InvalidRequest, match=r"5,000,000 s.*fps"):
        first_layout("qwen2_5_vl", movie(4, duration_s=10**7))
