"""What counts as change between a fixed camera's frames."""

import numpy as np
import pytest

from tandem_encoder.media.changes import find_changes

RANDOM = np.random.default_rng(0)
ROOM = RANDOM.integers(30, 200, (1, 20, 28, 3)).astype(float)  # A cell is 4x4 of these pixels.


def changes(*frames, group=1, margin=0, threshold=12, max_work=6):
    thumbnails = [frame.round().clip(0, 255).astype(np.uint8) for frame in (ROOM, *frames)]
    options = {"cell": 16, "group": group, "threshold": threshold, "max_work": max_work}
    return find_changes(thumbnails, (5, 7), margin=margin, **options)


def counts(*frames, **options):
    return changes(*frames, **options).sum(axis=(1, 2)).tolist()


def with_spot(levels, rows=slice(17, 18), columns=slice(25, 26), frame=ROOM):
    frame = frame.copy()
    frame[:, rows, columns] += levels
    return frame


def test_one_pixel_of_a_thumbnail_runs_its_group_when_it_comes_and_when_it_goes():
    spot = with_spot(40)
    assert np.argwhere(changes(spot)[1]).tolist() == [[4, 6]]
    assert counts(spot, spot, ROOM) == [35, 1, 0, 1]
    assert counts(spot, group=4) == [35, 3]  # The grid's edge cuts the group to 1x3.


def test_only_a_strong_change_has_a_margin():
    assert counts(with_spot(40), margin=2) == [35, 9]
    assert counts(with_spot(20), margin=2) == [35, 1]


def test_a_slow_fade_is_compared_with_the_pixels_that_last_ran():
    assert counts(*(with_spot(5 * step) for step in range(1, 7))) == [35, 0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("gain", [1.12, 0.9, (1.1, 1, 0.92)])
def test_exposure_drift_and_noise_are_no_change_and_hide_none(gain):
    drifted = ROOM * gain + RANDOM.normal(0, 1.5, ROOM.shape)
    spot = with_spot(40, frame=drifted)
    assert counts(drifted, spot, spot, with_spot(40)) == [35, 0, 1, 0, 0]


def test_with_a_threshold_of_zero_any_difference_is_change():
    assert counts(ROOM, with_spot(1), ROOM + 1, threshold=0) == [35, 0, 1, 35]


def test_a_frame_that_mostly_changed_runs_in_full():
    assert counts(with_spot(50, slice(16), slice(None))) == [35, 35]
    assert counts(ROOM / 2, ROOM / 2) == [35, 35, 0], "a lamp is switched off"


def test_a_key_frame_bounds_the_work_of_a_chain():
    half = with_spot(50, slice(8), slice(None))
    assert counts(half, ROOM, half, ROOM, max_work=2) == [35, 14, 14, 35, 14]
