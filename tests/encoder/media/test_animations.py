"""Animated images, and frames that the user already sampled."""

import pytest
from PIL import Image

from tandem_core.errors import InvalidMedia
from tests.support.media.drawing import SIZE, WHITE, encoded, number_on, numbered


def animation(format_name, delays_ms, **options):
    first, *rest = (numbered(number + 1) for number in range(len(delays_ms)))
    return encoded(
        first, format_name, save_all=True, append_images=rest, duration=delays_ms, **options
    )


def jpegs(count):
    return [encoded(numbered(number), "JPEG") for number in range(count)]


@pytest.mark.parametrize("format_name", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_is_a_video_timed_by_its_delays(upload, format_name):
    clip = upload(animation(format_name, [100, 500, 200, 1200]))
    probed = clip.probe(num_frames=-1)
    assert (probed.kind, probed.duration_s) == ("video", 2.0)
    assert [frame.time_s for frame in probed.frames] == [0, 0.1, 0.6, 0.8]
    assert [number_on(picture) for picture in clip.read(probed)] == [1, 2, 3, 4]
    assert clip.numbers(num_frames=2) == [2, 4]


@pytest.mark.parametrize("format_name", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_sent_as_an_image_is_its_first_frame(upload, format_name):
    clip = upload(animation(format_name, [100] * 3))
    assert clip.probe(kind="image").kind == "image"
    assert clip.numbers(kind="image") == [1]


def test_a_gif_without_delays_plays_as_in_a_browser(upload):
    assert upload(animation("GIF", [0, 0, 0])).times() == [0, 0.1, 0.2]


def test_the_poster_of_an_apng_is_not_one_of_its_frames(upload):
    assert upload(animation("PNG", [100] * 4, default_image=True)).numbers() == [2, 3, 4]


@pytest.mark.parametrize("format_name", ["GIF", "PNG", "WEBP"])
def test_every_frame_of_a_sticker_is_put_on_the_background(upload, format_name):
    frames = [Image.new("RGBA", SIZE) for _ in range(3)]
    for step, frame in enumerate(frames):
        frame.paste("red", (16 * step + 16, 16, 16 * step + 32, 32))
    data = encoded(frames[0], format_name, save_all=True, append_images=frames[1:])
    assert [picture.getpixel((90, 60)) for picture in upload(data).pictures()] == [WHITE] * 3


@pytest.mark.parametrize("format_name", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_that_is_mostly_cut_off_is_refused(upload, format_name):
    data = animation(format_name, [100] * (3 if format_name == "GIF" else 20))
    with pytest.raises(InvalidMedia, match="truncated"):
        upload(data[: len(data) * 2 // 5]).probe()


def test_an_animated_avif_is_not_padded_like_a_still(upload):
    with pytest.raises(InvalidMedia, match="truncated"):
        upload(animation("AVIF", [100] * 10)[:-6]).probe()


@pytest.mark.parametrize("format_name", ["GIF", "PNG", "WEBP"])
def test_a_truncated_animation_is_read_up_to_its_last_whole_frame(upload, format_name):
    data = animation(format_name, [100] * 10)
    intact = [picture.tobytes() for picture in upload(data).pictures(num_frames=-1)]
    for length in range(len(data) * 3 // 4, len(data) - 12, 13):
        clip = upload(data[:length])
        probed = clip.probe(num_frames=-1)
        count = len(probed.frames)
        assert 5 <= count <= 10
        assert [picture.tobytes() for picture in clip.read(probed)] == intact[:count]
        assert f"truncated after frame {count}." in probed.warnings[0]


def test_frames_already_sampled_are_all_used_at_two_a_second(upload):
    clip = upload(jpegs(40))
    assert clip.numbers() == list(range(40))
    assert clip.times() == [number / 2 for number in range(40)]
    assert clip.probe().duration_s == 20


def test_fps_times_sampled_frames_and_drops_none(upload):
    assert upload(jpegs(3)).times(fps=0.25) == [0, 4, 8]


def test_sampled_frames_obey_a_count_or_a_window(upload):
    clip = upload(jpegs(12))
    assert clip.numbers(num_frames=4) == clip.numbers(max_frames=4) == [1, 4, 7, 10]
    assert clip.numbers(fps=1, start_s=3, end_s=6) == [3, 4, 5]


def test_a_sampled_frame_of_another_shape_gets_bars_and_is_not_stretched(upload):
    square = Image.new("RGB", (200, 200))
    _, second = upload([encoded(numbered(), "JPEG"), encoded(square, "PNG")]).pictures()
    assert [second.getpixel((x, 32)) for x in (15, 16, 79, 80)] == [
        WHITE,
        (0,) * 3,
        (0,) * 3,
        WHITE,
    ]


@pytest.mark.parametrize("bad", [b"", b"not a picture", jpegs(1)[0][:-200]])
def test_a_bad_sampled_frame_is_named(upload, bad):
    with pytest.raises(InvalidMedia, match="frame 3 of 4"):
        upload([*jpegs(2), bad, *jpegs(1)]).probe()
