import asyncio
import os
import time
from fractions import Fraction

import av
import numpy as np
import pytest

from tandem.watch.sources import recording
from tandem.watch.sources.types import Failed, Finished, Gap, Window
from tests.support.media.drawing import SIZE, Upload, distance, film, numbered, remuxed
from tests.support.patience import PATIENCE_S, eventually
from tests.tandem.watch.sources.following import (
    Follower,
    assert_contiguous,
    numbers_in,
    read_whole,
    upload_of,
)

HEVC = {"codec": "libx265", "options": {"x265-params": "log-level=none"}}
FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}


def old_file(folder, data, name="video"):
    path = folder / name
    path.write_bytes(data)
    os.utime(path, (1e9, 1e9))
    return path


def pictures(first, stop, size=SIZE):
    return [numbered(number, size) for number in range(first, stop)]


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(recording, "_QUIET_S", PATIENCE_S)


@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"options": {"g": "1000"}},
        {"options": {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"}},
        {"container": "mpegts"},
        {"container": "matroska"},
        {"container": "h264"},
        {"container": "avi", "codec": "mjpeg", "pix_fmt": "yuvj420p"},
        {"container": "avi"},
        {"container": "webm", "codec": "libvpx"},
        {"muxing": FRAGMENTED},
        HEVC,
        HEVC | {"container": "mpegts"},
    ],
    ids=str,
)
def test_windows_are_exact_whatever_the_keyframes(tmp_path, encoding):
    read = read_whole(old_file(tmp_path, film(45, **encoding)), tmp_path, 1.3)

    assert read.spans() == [(0, 1.3), (1.3, 2.6), (2.6, 3.9), (3.9, 4.5)]
    assert read.numbers() == list(range(45))
    assert isinstance(read.events[-1], Finished)
    assert {window.time for window in read.of(Window)} == {None}


def test_overlap_and_a_short_remainder_are_as_in_batch(tmp_path):
    read = read_whole(old_file(tmp_path, film(221)), tmp_path, 10, 4)

    assert read.spans() == [(0, 10), (6, 16), (12, 22.1)]
    assert numbers_in(read.of(Window)[1]) == list(range(60, 160))


def test_a_clip_keeps_rotation_and_aspect_ratio_and_has_no_sound(tmp_path):
    def prepare(stream):
        stream.set_display_rotation(90)
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    path = tmp_path / "video.mp4"
    turned = old_file(tmp_path, film(20, prepare=prepare))
    with av.open(turned) as source, av.open(path, "w") as output:
        sound = output.add_stream("aac", 8000)
        video = output.add_stream_from_template(source.streams.video[0])
        silence = av.AudioFrame("fltp", "stereo", 1024)
        silence.sample_rate = 8000
        for plane in silence.planes:
            plane.update(bytes(plane.buffer_size))
        output.mux(sound.encode(silence) + sound.encode())
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = video
            output.mux(packet)

    window = read_whole(path, tmp_path).of(Window)[0]

    expected = Upload(tmp_path / "whole", path.read_bytes()).picture(num_frames=-1)
    assert expected.size == (64, 144)
    assert distance(upload_of(window).picture(num_frames=-1), expected) == 0
    with av.open(window.clip) as clip:
        assert [stream.type for stream in clip.streams] == ["video"]


def test_frames_that_an_edit_list_hides_are_in_no_window(tmp_path):
    def trim(packets):
        for packet in packets:
            ticks = round(0.4 / packet.time_base)
            packet.pts, packet.dts = packet.pts - ticks, packet.dts - ticks
        return packets

    read = read_whole(old_file(tmp_path, remuxed(film(24), "mp4", trim)), tmp_path)

    assert read.spans() == [(0, 1), (1, 2)]
    assert read.numbers() == list(range(4, 24))


@pytest.mark.parametrize("encoding", [{}, HEVC], ids=["h264", "hevc"])
def test_the_resolution_can_change_as_the_clock_starts_again(tmp_path, encoding):
    parts = pictures(0, 15), pictures(15, 40, (192, 128))
    data = b"".join(film(part, "mpegts", **encoding) for part in parts)

    read = read_whole(old_file(tmp_path, data), tmp_path)

    assert read.spans() == [(0, 1), (1, 2), (2, 3), (3, 4)]
    assert read.numbers() == list(range(40))
    with av.open(read.of(Window)[-1].clip, options={"codec_whitelist": "none"}) as clip:
        assert clip.streams.video[0].width == 192


@pytest.mark.parametrize(
    "ticks",
    [[*range(20), *range(9000, 9020)], range(2**33 // 9000 - 20, 2**33 // 9000 + 20)],
    ids=["jump", "wrap-around"],
)
def test_times_go_on_when_a_streams_clock_jumps(tmp_path, ticks):
    data = film(40, "mpegts", ticks=ticks, options={"bf": "0"})

    read = read_whole(old_file(tmp_path, data), tmp_path, 2)

    assert read.spans() == [(0, 2), (2, 4)]
    assert read.numbers() == list(range(40))


def test_the_last_frame_can_last_long(tmp_path):
    def hold(packets):
        packets[-1].duration *= 61
        return packets

    data = remuxed(film(20, options={"bf": "0"}), "mp4", hold)
    read = read_whole(old_file(tmp_path, data), tmp_path, 4)

    assert read.spans() == [(0, 4), (4, 8)]
    assert read.numbers() == [*range(20), 19]
    assert isinstance(read.events[-1], Finished)


def test_a_long_pause_in_a_recording_is_a_gap(tmp_path):
    data = film(20, "matroska", ticks=[*range(10), *range(9000, 9010)], options={"bf": "0"})

    read = read_whole(old_file(tmp_path, data), tmp_path, 2)

    assert read.spans() == [(0, 1), (1, 900), (900, 901)]
    assert [type(event) for event in read.events] == [Window, Gap, Window, Finished]


def test_memory_is_bounded_when_keyframes_are_rare(tmp_path):
    def pad(packets):
        for packet in packets:
            filler = b"\x0c" + b"\xff" * (4 << 20) + b"\x80"
            padded = av.Packet(bytes(packet) + len(filler).to_bytes(4) + filler)
            padded.pts, padded.dts, padded.time_base = packet.pts, packet.dts, packet.time_base
            padded.is_keyframe, padded.duration = packet.is_keyframe, packet.duration
            yield padded if packet.pts * packet.time_base < 2 else packet

    data = film(60, options={"g": "50", "bf": "0", "sc_threshold": "0"})
    read = read_whole(old_file(tmp_path, remuxed(data, "mp4", pad)), tmp_path, 2)

    assert_contiguous(read.spans())
    [gap] = read.of(Gap)
    assert (gap.end_s, "keyframes are too far apart" in gap.reason) == (5, True)
    assert numbers_in(read.of(Window)[-1]) == list(range(50, 60))


def test_a_file_is_read_only_as_fast_as_it_is_taken_and_resumes(tmp_path):
    path = old_file(tmp_path, film(100))
    with Follower(path, tmp_path, 2, 0.5, limit=2) as first:
        first.wait_for(Window, 2)
        eventually(lambda: len(list(first.clips.iterdir())) == 3)  # One is cut in advance.
        first.stop()
        assert sorted(first.clips.iterdir()) == [window.clip for window in first.events]

    second = read_whole(path, tmp_path, 2, 0.5, after=first.events)

    assert first.spans() + second.spans() == read_whole(path, tmp_path, 2, 0.5).spans()
    assert read_whole(path, tmp_path, 2, 0.5, after=second.events).events == []


@pytest.mark.parametrize(
    "encoding",
    [
        {"container": "mpegts"},
        {"container": "matroska", "muxing": {"live": "1"}},
        {"muxing": FRAGMENTED},
        {"muxing": {"movflags": "frag_keyframe"}},
    ],
    ids=str,
)
def test_a_growing_file_is_followed_until_it_rests(tmp_path, monkeypatch, patient, encoding):
    data, path = film(200, **encoding), tmp_path / "video"
    path.touch()
    with Follower(path, tmp_path, 3) as follower, path.open("ab", buffering=0) as file:
        file.write(data[: len(data) * 2 // 3])
        follower.wait_for(Window, 2)
        file.write(data[len(data) * 2 // 3 :])
        follower.wait_for(Window, 6)
        monkeypatch.setattr(recording, "_QUIET_S", 0)
        follower.wait_for_end()

    assert follower.spans() == [(at_s, min(at_s + 3, 20)) for at_s in range(0, 20, 3)]
    assert follower.numbers() == list(range(200))


@pytest.mark.parametrize(("container", "muxing"), [("mpegts", {}), ("mp4", FRAGMENTED)])
def test_a_file_has_not_ended_while_ffmpeg_fills_a_block(tmp_path, container, muxing):
    def is_settled_after_a_minute():
        os.utime(path, (time.time() - 60,) * 2)
        return asyncio.run(recording.Recording(str(path), None, {}, asyncio.Event()).is_settled())

    path, noise = tmp_path / "video", np.random.default_rng(0)
    with av.open(path, "w", container, container_options=muxing) as output:
        stream = output.add_stream("mpeg4", 10, width=320, height=240, options={"g": "1"})
        while not path.exists() or path.stat().st_size < 1000:
            picture = noise.integers(0, 256, (240, 320, 3), np.uint8)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        assert not is_settled_after_a_minute()
    assert is_settled_after_a_minute()


def test_a_stop_gives_the_partial_window_of_a_growing_file(tmp_path, patient):
    data, path = film(60, "mpegts"), tmp_path / "video"
    path.write_bytes(data[: len(data) * 3 // 4 + 50])
    with Follower(path, tmp_path, 3) as first:
        first.wait_for(Window)
        first.stop()
    second = read_whole(old_file(tmp_path, data), tmp_path, 3, after=first.events)

    assert [type(event) for event in first.events] == [Window, Window]
    assert_contiguous(first.spans() + second.spans())
    assert first.numbers()[:35] == list(range(35))
    assert second.numbers()[-1] == 59


def test_a_plain_mp4_is_read_once_it_is_whole(tmp_path, patient):
    data, path = film(20), tmp_path / "video"
    path.write_bytes(data[:-100])
    with Follower(path, tmp_path) as follower, path.open("ab", buffering=0) as file:
        eventually(lambda: any(str(path) in str(p.open_files()) for p in follower.readers()))
        file.write(data[-100:])
        follower.wait_for_end()

    assert follower.numbers() == list(range(20))


@pytest.mark.parametrize("how", ["in place", "by renaming", "between runs"])
def test_a_replaced_file_is_a_new_source(tmp_path, patient, how):
    path, other = tmp_path / "video", film(pictures(100, 160), "mpegts")
    path.write_bytes(film(50, "mpegts"))
    with Follower(path, tmp_path, 2) as follower:
        follower.wait_for(Window, 2)
        if how == "between runs":
            follower.stop()
            old_file(tmp_path, other)
            follower = read_whole(path, tmp_path, 2, after=follower.events)
        elif how == "in place":
            path.write_bytes(other)
        else:
            old_file(tmp_path, other, "other").rename(path)
        window = eventually(lambda: [w for w in follower.of(Window) if w.source != str(path)])[0]

    assert (window.source, window.start_s) == (f"{path} (2)", 0)
    assert numbers_in(window) == list(range(100, 120))


def test_a_shorter_file_with_the_same_first_frame_is_a_new_source(tmp_path):
    first = read_whole(old_file(tmp_path, film(60, options={"qp": "9"})), tmp_path, 6)
    path = old_file(tmp_path, film(20, options={"qp": "9"}))

    [window] = read_whole(path, tmp_path, 6, after=first.events).of(Window)

    assert window.version == first.events[0].version
    assert (window.source, window.start_s, window.end_s) == (f"{path} (2)", 0, 2)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: b"", "empty"),
        (lambda: film(20)[:1000], "never finished"),
        (lambda: b"some text\n" * 100, "no video"),
        (lambda: b"ffconcat version 1.0\nfile other.mp4\n", "no video"),
        (lambda: b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.mp4\n", "no video"),
    ],
)
def test_a_file_that_is_no_video_fails_with_a_reason(tmp_path, monkeypatch, make, reason):
    monkeypatch.chdir(tmp_path)
    old_file(tmp_path, film(20), "other.mp4")

    [event] = read_whole(old_file(tmp_path, make()), tmp_path).events

    assert isinstance(event, Failed)
    assert reason in event.reason


def test_a_truncated_mp4_gives_its_start_and_then_fails(tmp_path):
    whole = read_whole(old_file(tmp_path, film(200)), tmp_path, 20).of(Window)[0].clip.read_bytes()

    read = read_whole(old_file(tmp_path, whole[: len(whole) * 2 // 3]), tmp_path, 2)

    assert read.numbers()[:50] == list(range(50))
    assert "of its 20.0 s" in read.events[-1].reason
