import io
import subprocess
import sys
import time
from itertools import pairwise

import av
import psutil
import pytest
import trustme

from tandem.watch.sources import camera, process
from tandem.watch.sources.reader import demux, network
from tandem.watch.sources.types import Failed, Finished, Gap, Notice, Window
from tests.support.media.drawing import encoded, film, numbered
from tests.support.patience import eventually
from tests.support.servers.cameras import PASSWORD, USER, MediaMtx, MjpegCamera
from tests.support.servers.stores import WebServer
from tests.tandem.watch.sources.following import Follower, assert_contiguous, numbers_in, read_whole

LOOP = 100
HEVC = {"codec": "libx265", "options": {"x265-params": "log-level=none"}}


@pytest.fixture
def server(tmp_path):
    certificate = tmp_path / "server.pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    with MediaMtx(tmp_path, certificate) as server:
        yield server


@pytest.fixture
def mjpeg():
    with MjpegCamera([encoded(numbered(number), "JPEG") for number in range(LOOP)]) as mjpeg:
        yield mjpeg


def assert_no_frame_is_missing(window):
    steps = {(after - before) % LOOP for before, after in pairwise(numbers_in(window))}
    assert steps == {1}


def test_every_second_is_accounted_for_when_the_server_restarts(tmp_path, server):
    server.publish("door", film(LOOP, options={"g": "7"}))
    url = f"rtsp://{USER}:{PASSWORD}@127.0.0.1:{server.port}/door"
    with Follower(url, tmp_path, origin=time.time() - 1000) as follower:
        [window, *_] = follower.wait_for(Window, 2)
        [reader] = follower.readers()
        assert "hunter2" not in str((reader.cmdline(), reader.environ()))
        assert not any("torch" in each.path or "grpc" in each.path for each in reader.memory_maps())
        server.kill()
        follower.wait_for(Gap, len(follower.of(Gap)) + 2)  # Gaps come while the outage lasts.
        server.start()
        follower.wait_for(Window, len(follower.of(Window)) + 1)
        follower.stop()

    assert_contiguous(follower.spans())
    assert follower.spans()[-1][1] == pytest.approx(time.time() - follower.origin, abs=60)
    assert follower.events[0].reason == "The command was not running."
    assert follower.events[0].end_s >= 1000
    assert all(gap.end_s - gap.start_s < 1.001 for gap in follower.of(Gap)[1:])
    assert window.time == follower.origin + window.start_s
    assert window.end_s - window.start_s == pytest.approx(1)
    assert_no_frame_is_missing(window)
    assert all(numbers_in(window) for window in follower.of(Window))
    assert "hunter2" not in str(follower.events)
    assert not follower.readers()


def test_h265_over_rtsps_gives_a_partial_window_at_a_stop(tmp_path, server):
    url = server.publish("door", film(LOOP, **HEVC))
    url = url.replace("rtsp:", "rtsps:").replace(f":{server.port}/", f":{server.tls_port}/")
    with Follower(url, tmp_path, 2, 0.5) as follower:
        [window, *_] = follower.wait_for(Window)
        last = follower.stop().of(Window)[-1]

    assert_no_frame_is_missing(window)
    assert last.start_s == pytest.approx(follower.of(Window)[-2].end_s - 0.5)
    assert numbers_in(last)
    with av.open(window.clip) as clip:
        assert clip.streams.video[0].codec_context.codec_tag == "hvc1"


def test_a_first_keyframe_without_a_time_follows_its_leading_frames():
    with av.open(io.BytesIO(film(40, "mpegts", **HEVC))) as container:
        frames = list(demux.frames_of(container, is_live=True))
    keyframes = [number for number, frame in enumerate(frames) if frame.packet.is_keyframe]
    assert any(frames[number + 1].pts_s < frames[number].pts_s for number in keyframes)

    for number in keyframes:
        true_s, frames[number].pts_s = frames[number].pts_s, None
        network._date_first(frames[number:])
        assert frames[number].pts_s == pytest.approx(true_s)


@pytest.mark.parametrize(
    ("password", "message"),
    [("hunter3", "password is wrong"), (PASSWORD, "no stream at this path")],
)
def test_a_wrong_password_or_path_is_reported_first(tmp_path, server, password, message):
    with Follower(server.url("nothing", password), tmp_path) as follower:
        [notice] = follower.wait_for(Notice)

    assert message in notice.message
    assert "hunter" not in str(follower.events)


def test_mjpeg_is_timed_by_arrival(tmp_path, mjpeg):
    with Follower(f"{mjpeg.url}?pwd=hunter#2&channel=1", tmp_path) as follower:
        follower.wait_for(Window, 2)
        follower.stop()

    assert mjpeg.paths == ["/video?pwd=hunter%232&channel=1"]
    assert follower.events[0].source == f"{mjpeg.url}?pwd=***&channel=1"
    assert_contiguous(follower.spans())
    # A frame is still shown as the next window starts, so it is in both.
    assert {(after - before) % LOOP for before, after in pairwise(follower.numbers())} - {0} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("filler", [b"", b"no frames" * 100], ids=["nothing", "bytes"])
def test_a_stream_without_frames_is_connected_again(tmp_path, mjpeg, filler):
    with Follower(mjpeg.url, tmp_path) as follower:
        follower.wait_for(Window)
        mjpeg.filler = filler
        follower.wait_for(Notice)
        mjpeg.filler = None
        follower.wait_for(Window, len(follower.of(Window)) + 1)

    assert len(mjpeg.paths) > 1
    assert_contiguous(follower.spans())


def test_a_reader_that_hangs_is_killed(tmp_path, mjpeg, monkeypatch):
    with Follower(mjpeg.url, tmp_path) as follower:
        follower.wait_for(Window)
        [reader] = follower.readers()
        reader.suspend()
        with monkeypatch.context() as patch:
            patch.setattr(process, "_DEADLINE_S", 1)
            [notice, *_] = follower.wait_for(Notice)
        follower.wait_for(Window, len(follower.of(Window)) + 1)

    assert "hung" in notice.message
    assert not reader.is_running()
    assert_contiguous(follower.spans())


def test_a_reader_removes_its_clips_and_ends_when_its_parent_is_killed(tmp_path, mjpeg):
    script = """if True:
        import asyncio, pathlib, sys, time
        from tandem.watch.sources.follow import follow, source_of
        from tandem.watch.sources.types import Plan

        async def main():
            plan = Plan(0.5, 0, pathlib.Path(sys.argv[2]), time.time())
            async for event in follow(source_of(sys.argv[1]), plan, asyncio.Event()):
                pass

        asyncio.run(main())
    """
    with subprocess.Popen([sys.executable, "-c", script, mjpeg.url, tmp_path]) as parent:
        try:
            eventually(lambda: list(tmp_path.glob("*.mp4")))
            [reader] = psutil.Process(parent.pid).children()
        finally:
            parent.kill()

    eventually(lambda: not list(tmp_path.iterdir()))
    eventually(lambda: not reader.is_running() or reader.status() == psutil.STATUS_ZOMBIE)


def hls_files(folder, segment_type="mpegts"):
    """Ten segments of one second each."""
    (folder := folder / "hls").mkdir()
    (folder / "whole").write_bytes(film(LOOP, options={"sc_threshold": "0"}))
    options = {"hls_time": "1", "hls_list_size": "0", "hls_segment_type": segment_type}
    with (
        av.open(folder / "whole") as source,
        av.open(folder / "a.m3u8", "w", container_options=options) as output,
    ):
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            output.mux(packet)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def playlist(segments, end):
    head = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n"
    return (head + "".join(f"#EXTINF:1,\n{name}\n" for name in segments) + end).encode()


@pytest.mark.parametrize("segment_type", ["mpegts", "fmp4"])
def test_a_finished_playlist_is_read_like_a_file(tmp_path, segment_type):
    with WebServer(hls_files(tmp_path, segment_type), has_ranges=False) as web:
        url = f"{web.url}/a.m3u8"
        with Follower(url, tmp_path, 2.5, origin=1, limit=1) as first:
            first.wait_for(Window)
            first.stop()
        second = read_whole(url, tmp_path, 2.5, origin=1, after=first.events)

    assert first.spans() + second.spans() == [(0, 2.5), (2.5, 5), (5, 7.5), (7.5, 10)]
    assert first.numbers() + second.numbers() == list(range(LOOP))
    assert second.events[0].time is None
    assert isinstance(second.events[-1], Finished)


def test_missing_segments_are_not_passed_over_in_silence(tmp_path, monkeypatch):
    monkeypatch.setattr(camera, "_RECORDING_TRIES", 1)
    files = hls_files(tmp_path)
    for number in (2, 7, 8, 9):
        del files[f"a{number}.ts"]
    with WebServer(files, has_ranges=False) as web:
        read = read_whole(f"{web.url}/a.m3u8", tmp_path, 5)

    assert read.spans() == [(0, 2), (2, 3), (3, 7)]
    assert [type(event) for event in read.events] == [Window, Gap, Window, Failed]


def test_a_live_playlist_is_followed_until_it_ends(tmp_path):
    with WebServer(hls_files(tmp_path), has_ranges=False) as web:

        def script(path, query):
            segments = [f"a{number}.ts" for number in range(min(1 + web.requests[path], 10))]
            return playlist(segments, "#EXT-X-ENDLIST\n" * has_ended) if "m3u8" in path else None

        web.script, has_ended = script, False
        with Follower(f"{web.url}/a.m3u8", tmp_path) as follower:
            [window, *_] = follower.wait_for(Window)
            has_ended = True
            follower.wait_for(Notice)
            follower.wait_for(Gap, len(follower.of(Gap)) + 1)

    assert window.time == follower.origin + window.start_s
    assert_no_frame_is_missing(window)
    assert_contiguous(follower.spans())
    assert not follower.of(Finished)


@pytest.mark.parametrize("prefix", ["file:", "file://", "crypto+file:", "concat:"])
def test_a_playlist_cannot_name_a_local_file(tmp_path, prefix):
    (private := tmp_path / "private.ts").write_bytes(film(10, "mpegts"))
    files = {"a.m3u8": playlist([f"{prefix}{private}"], end="#EXT-X-ENDLIST\n")}
    with WebServer(files, has_ranges=False) as web, Follower(f"{web.url}/a.m3u8", tmp_path) as read:
        read.wait_for(Notice | Window)

    assert not read.of(Window)
