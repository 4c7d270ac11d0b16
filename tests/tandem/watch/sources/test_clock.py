"""Hours of a camera, with times that the test makes up."""

import random
from itertools import pairwise
from types import SimpleNamespace

import pytest

from tandem.watch.sources.reader.clock import LiveClock
from tandem.watch.sources.reader.demux import Frame


def times_of(stamps_and_arrivals):
    packet = SimpleNamespace(is_keyframe=False, is_discard=False)
    track = SimpleNamespace(has_b_frames=False)
    frames = [Frame(packet, track, pts_s, 0.2, arrival) for pts_s, arrival in stamps_and_arrivals]
    clock = LiveClock(frames[0], origin=0)
    for frame in frames[1:]:
        clock.stamp(frame)
    return [frame.time_s for frame in frames]


@pytest.mark.parametrize(("speed", "error_s"), [(1, 0.1), (1.01, 0.5), (0.99, 0.5), (2, 20)])
@pytest.mark.parametrize("segment_s", [0, 6])
def test_a_camera_that_drifts_stays_near_the_wall_clock(speed, error_s, segment_s):
    filmed = [number / 5 for number in range(20_000)]
    delay = random.Random(0).random
    sent = [at_s - at_s % segment_s + segment_s - 0.2 if segment_s else at_s for at_s in filmed]
    arrivals = [0] + [at_s + delay() ** 8 for at_s in sent[1:]]

    times_s = times_of(zip([speed * at_s for at_s in filmed], arrivals, strict=True))

    assert abs(times_s[-1] - filmed[-1]) < error_s
    assert all(0 < after - before < 0.5 for before, after in pairwise(times_s))


@pytest.mark.parametrize("jump_s", [-(2**32) / 90_000, -30, 2, 30, 10**6])
def test_a_jump_in_a_cameras_timestamps_changes_no_time(jump_s):
    filmed = [number / 5 for number in range(100)]

    times_s = times_of((at_s + jump_s * (at_s > 10), at_s) for at_s in filmed)

    assert times_s == pytest.approx(filmed)


def test_a_real_pause_is_kept():
    filmed = [number / 5 for number in (*range(50), *range(70, 100))]
    assert times_of((at_s, at_s) for at_s in filmed) == pytest.approx(filmed)
