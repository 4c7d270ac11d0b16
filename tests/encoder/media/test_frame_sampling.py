import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tandem_core.api.media_options import from_names
from tandem_core.errors import InvalidRequest
from tandem_encoder.media.frame_sampling import choose_frames
from tandem_encoder.media.reader import read_frames
from tandem_encoder.media.timeline import Timeline
from tandem_encoder.media.types import FrameOptions, MediaLimits
from tandem_encoder.media.video.container import Container
from tests.support.media.drawing import SIZE, WHITE, Upload, encoded, film, number_on

EVERY_TWO_SECONDS = {"g": "60", "sc_threshold": "0"}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """20 s at 30 frames a second."""
    data = film(600, rate=30, options=EVERY_TWO_SECONDS)
    return Upload(tmp_path_factory.mktemp("clip") / "upload", data)


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"num_frames": -1, "max_frames": 9, "sampling": "uniform"},
        {"fps": 0.5, "sampling": "keyframes"},
        {"start_s": 0, "end_s": 2, "sampling": "motion"},
    ],
)
def test_frame_options_take_their_fields_from_the_message_by_name(given):
    message = from_names(given | {"max_pixels": 100})
    assert FrameOptions.from_message(message) == FrameOptions(**given)


@pytest.mark.parametrize("count", [1, 8, 50, 599])
def test_num_frames_gives_exactly_that_many(clip, count):
    assert len(set(clip.numbers(num_frames=count))) == count


@pytest.mark.parametrize("count", [-1, 600, 10**9])
def test_num_frames_beyond_the_clip_gives_every_frame_once(clip, count):
    assert [frame.key for frame in clip.probe(num_frames=count).frames] == list(range(600))


def test_num_frames_takes_the_middle_of_equal_stretches_and_reports_their_times(clip):
    assert clip.numbers(num_frames=4) == [75, 225, 375, 525]
    assert clip.times(num_frames=4) == [2.5, 7.5, 12.5, 17.5]
    assert clip.times(num_frames=2, start_s=4, end_s=8) == [5, 7]


@pytest.mark.parametrize("fps", [1, 2, 0.3])
def test_fps_reports_source_times_whatever_the_rate(clip, fps):
    assert clip.times(fps=fps) == pytest.approx(np.arange(0, 20, 1 / fps))


def test_an_fps_above_the_clips_own_repeats_no_frame(clip):
    assert len(clip.times(fps=1e300)) == 600


def test_times_rounded_to_milliseconds_lose_no_frame_at_the_clips_own_rate(upload):
    assert upload(film(30, "matroska", rate=30)).numbers(fps=30) == list(range(30))


@pytest.mark.parametrize("offset_s", [0, 0.2])
def test_overlapping_windows_share_their_frames(clip, offset_s):
    first = clip.probe(fps=2, start_s=0, end_s=10).frames
    second = clip.probe(fps=2, start_s=5 - offset_s, end_s=15 - offset_s).frames
    assert (len(first), len(second), len({*first} & {*second})) == (20, 20, 10)


def test_a_picture_has_one_key_however_it_was_chosen(clip):
    ways = [{"num_frames": 5}, {"fps": 0.5}, {"sampling": "keyframes"}, {"start_s": 6}]
    for options in ways:
        assert [frame.key for frame in clip.probe(**options).frames] == clip.numbers(**options)


def test_of_several_options_the_fewest_frames_win(clip):
    assert clip.times(num_frames=4, fps=2) == clip.times(num_frames=4)
    assert clip.times(num_frames=50, fps=1) == clip.times(num_frames=-1, fps=1) == clip.times(fps=1)
    assert clip.times(fps=2, max_frames=5) == clip.times(num_frames=5)


def test_the_default_is_two_a_second_between_4_and_32(clip):
    assert clip.times(end_s=3) == [0, 0.5, 1, 1.5, 2, 2.5]
    assert clip.times(end_s=1) == clip.times(end_s=1, num_frames=4)
    assert clip.times() == clip.times(num_frames=32)


def test_max_frames_replaces_the_default_ceiling(clip):
    assert len(clip.times(max_frames=64)) == 40
    assert len(clip.times(max_frames=2, end_s=1)) == 2


@pytest.mark.parametrize("frames", [1, 4])
def test_a_clip_shorter_than_one_interval_still_gives_a_frame(upload, frames):
    assert upload(film(frames)).numbers(fps=1) == [0]


def test_a_window_between_two_ticks_still_gives_a_frame(clip):
    assert clip.times(fps=1, start_s=3.2, end_s=3.8) == [3.5]
    assert clip.times(start_s=3.01, end_s=3.02) == [3]


def test_a_window_may_end_after_the_video_but_not_start_there(clip):
    assert clip.times(fps=1, start_s=18, end_s=99) == [18, 19]
    with pytest.raises(InvalidRequest, match="only 20 s long") as refusal:
        clip.probe(start_s=20)
    assert refusal.value.param == "start_s"


@settings(deadline=None, database=None)
@given(
    delays_s=st.lists(st.floats(1e-4, 100), min_size=1, max_size=40),
    count=st.integers(1, 50),
    start=st.floats(0, 0.99),
    length=st.floats(1e-6, 2),
    sampling=st.sampled_from(["uniform", "keyframes", "motion"]),
)
def test_any_timing_gives_distinct_frames_of_the_window(delays_s, count, start, length, sampling):
    timeline = Timeline.from_delays(delays_s)
    window = {"start_s": start * sum(delays_s), "end_s": (start + length) * sum(delays_s)}

    def choose(num_frames):
        options = FrameOptions(num_frames, sampling=sampling, **window)
        return choose_frames(timeline, options, MediaLimits(), read_pictures).tolist()

    def read_pictures(frames):
        return [Image.new("RGB", (1, 1), "red" if frame % 7 else "blue") for frame in frames]

    chosen, available = choose(count), choose(-1)
    assert chosen == sorted({*chosen} & {*available})
    assert len(chosen) == min(count, len(available))


def test_keyframes_are_as_many_as_asked_if_the_video_has_them(clip):
    assert clip.times(sampling="keyframes", num_frames=5) == [2, 6, 10, 14, 18]
    assert clip.numbers(sampling="keyframes", num_frames=30) == list(range(0, 600, 60))


def test_keyframes_stay_within_the_window(clip):
    assert clip.times(sampling="keyframes", start_s=3, end_s=8) == [4, 6]
    assert clip.times(sampling="keyframes", start_s=2.5, end_s=3.5) == [3]


@pytest.fixture
def packets_decoded(monkeypatch):
    """The timestamp of each packet that is read after a seek, and so goes to a decoder."""
    times_s, packets_from = [], Container.packets_from

    def watched(container, point):
        for packet in packets_from(container, point):
            times_s.append(float(packet.pts * packet.time_base))
            yield packet

    monkeypatch.setattr(Container, "packets_from", watched)
    return times_s


def test_keyframes_decode_nothing_else(clip, packets_decoded):
    probed = clip.probe(sampling="keyframes", num_frames=5)
    packets_decoded.clear()
    clip.read(probed)
    assert sorted(packets_decoded) == [2, 6, 10, 14, 18]


def test_an_encoder_that_announces_b_frames_and_uses_none_is_no_slower(upload, packets_decoded):
    clip = upload(film(40, "mp4", "mpeg2video", options={"bf": "0", "sc_threshold": "1000000000"}))
    probed = clip.probe(sampling="keyframes")
    packets_decoded.clear()
    assert [number_on(picture) for picture in clip.read(probed)] == [0, 10, 20, 30]
    assert len(packets_decoded) == 4


def test_a_window_at_the_end_decodes_only_the_first_picture_of_what_precedes(clip, packets_decoded):
    assert clip.numbers(fps=2, start_s=18.5) == [555, 570, 585]
    assert not [time_s for time_s in packets_decoded if 0.5 < time_s < 18]


def test_frames_are_decoded_as_they_are_taken_and_not_all_at_once(clip, packets_decoded):
    probed = clip.probe(num_frames=-1)
    pictures = read_frames(clip.file, probed, probed.frames, WHITE)
    assert number_on(next(pictures)) == 0
    pictures.close()
    assert len(packets_decoded) < 60


def grainy_yard(count, visitor=range(0)):
    """A fixed camera's frames. A small object crosses them during the frames of `visitor`."""
    grain = np.random.default_rng(0).integers(100, 112, (count, SIZE[1], SIZE[0], 3), np.uint8)
    for step, frame in enumerate(visitor):
        grain[frame, 20:32, 4 * step : 4 * step + 8] = 250
    return [Image.fromarray(pixels) for pixels in grain]


@pytest.mark.parametrize("sampled", [False, True])
def test_motion_spends_most_frames_on_the_event_and_some_on_the_rest(upload, sampled):
    yard = grainy_yard(300, visitor=range(200, 220))
    clip = upload([encoded(picture, "BMP") for picture in yard] if sampled else film(yard))
    keys = [frame.key for frame in clip.probe(sampling="motion", num_frames=10).frames]
    assert len(set(keys)) == 10
    assert sum(200 <= key <= 220 for key in keys) >= 7
    assert keys[0] < 150


def test_motion_is_uniform_when_only_grain_moves(upload):
    clip = upload(film(grainy_yard(100)))
    assert clip.times(sampling="motion", num_frames=5) == clip.times(num_frames=5)
