import pytest

from tandem_core.api.media_options import from_names
from tandem_core.errors import ContextLengthExceeded, InvalidRequest
from tandem_encoder.families.dynamic_resolution.layout import Grid
from tandem_encoder.planning.resolution import MediaTokenLimit, ResolutionChoice
from tests.encoder.layouts import family, movie, photo

FULL_HD = movie(32, 1920, 1080)
ITS_ROWS = 16 * 69 * 39


def rows(limit, *items, model="qwen2_vl"):
    """Each item is a MediaProbe and its options."""
    choices = [
        ResolutionChoice("it", family(model), probe, from_names(given)) for probe, given in items
    ]
    return [layout.rows for layout in limit.fit(choices)]


def test_max_media_tokens_lowers_the_largest_item_first_and_little_more_than_it_must():
    big, small = rows(MediaTokenLimit(max_media_tokens=500), (photo(), {}), (photo(280, 280), {}))
    assert small == 100 and 360 <= big <= 400


def test_max_media_tokens_does_not_overrule_min_pixels():
    with pytest.raises(InvalidRequest, match=r"lowest resolution the media has 3\d\d tokens"):
        rows(MediaTokenLimit(max_media_tokens=200), (photo(), {"min_pixels": 300 * 784}))


@pytest.mark.parametrize("options", [{}, {"start_s": 0, "sampling": "motion"}])
def test_a_video_with_no_option_on_its_cost_leaves_an_eighth_of_the_context(options):
    [lowered] = rows(MediaTokenLimit(context_length=32768), (FULL_HD, options))
    assert 0.95 * 28672 < lowered < 28672
    assert rows(MediaTokenLimit(context_length=65536), (FULL_HD, options)) == [ITS_ROWS]


def test_its_size_follows_the_text_and_the_answer_only_once_they_need_more_than_that():
    def with_others(text, answer):
        return rows(MediaTokenLimit(None, 32768, text, answer), (FULL_HD, {}))[0]

    assert with_others(10, 0) == with_others(2000, 0) == with_others(3000, 1000)
    assert 0.9 * 12768 < with_others(12000, 8000) < 12768


@pytest.mark.parametrize(
    "options",
    [{"num_frames": 32}, {"fps": 2}, {"max_frames": 32}, {"max_pixels": 10**7}, {"min_pixels": 1}],
)
def test_an_option_on_its_cost_is_never_overruled(options):
    assert rows(MediaTokenLimit(context_length=32768), (FULL_HD, options)) == [ITS_ROWS]


def test_only_such_videos_shrink_to_fit_the_context():
    items = (photo(2800, 2800), {}), (movie(32), {"num_frames": 32}), (FULL_HD, {})
    image, asked_for, lowered = rows(MediaTokenLimit(context_length=32768), *items)
    assert (image, asked_for) == (10000, 16 * 576) and image + asked_for + lowered < 28672


def test_only_the_chosen_resolution_of_a_long_video_has_its_layout_built(monkeypatch):
    made, unit = [], Grid.unit
    monkeypatch.setattr(Grid, "unit", lambda *a, **k: made.append(1) or unit(*a, **k))
    long = movie(2048, 3840, 2160), {"num_frames": 2048}
    assert 25000 < rows(MediaTokenLimit(30000, 32768), long)[0] <= 30000
    assert len(made) == 1024

    with pytest.raises(ContextLengthExceeded, match=r"10802176 tokens.*max_media_tokens"):
        rows(MediaTokenLimit(context_length=32768), long)
    assert len(made) == 1024
