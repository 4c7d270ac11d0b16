"""`tandem watch` on the cameras of a real RTSP server."""

import signal
import threading
import time
from datetime import datetime

import pytest
from PIL import Image

from tests.support.media.drawing import film
from tests.support.messages import clip, scene
from tests.support.servers.cameras import MediaMtx
from tests.tandem.batch.gateway_proxy import GatewayProxy
from tests.tandem.watch.watching import (
    ALERT,
    Running,
    assert_every_second_has_one_line,
    kinds,
    lines,
    script_alerts,
    webhook,
)


@pytest.fixture
def rtsp(tmp_path):
    with MediaMtx(tmp_path) as started:
        yield started


def ends_with(path, *last):
    return kinds(path, "/door")[-len(last) :] == list(last)


def test_a_camera_comes_back_and_a_dead_one_holds_up_nothing(rtsp, proxy, output, tmp_path):
    door, dead = rtsp.publish("door", clip()), rtsp.url("dead")
    with Running(tmp_path / "log", dead, door, server=proxy.address, output=output) as watch:
        watch.until(lambda: ends_with(output, "answered", "answered"))
        rtsp.kill()
        watch.until(lambda: ends_with(output, "offline"))
        rtsp.start()
        watch.until(lambda: ends_with(output, "answered"))
        watch.stop()

    assert set(kinds(output, "/dead")) == {"offline"}
    for source in ("/door", "/dead"):
        assert_every_second_has_one_line(lines(output, source))
    origin = datetime.fromisoformat(lines(output)[0]["start_time"])
    assert origin.utcoffset() is not None
    for line in lines(output):
        elapsed = datetime.fromisoformat(line["end_time"]) - origin
        assert elapsed.total_seconds() == pytest.approx(line["end_s"], abs=0.005)
        if "caption" in line:
            with Image.open(output.parent / line["thumbnail"]) as thumbnail:
                assert (thumbnail.format, thumbnail.size) == ("JPEG", (96, 64))
        else:
            assert line["reason"]
    written = [path for path in output.parent.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in [*written, tmp_path / "log"])


def test_after_a_kill_it_goes_on_and_delivers_each_event_once(rtsp, proxy, output, tmp_path):
    door, hall = rtsp.publish("door", clip()), rtsp.url("hall")
    script_alerts(proxy, lambda: 0.9)
    with webhook(status=503) as hook:
        flags = {"alert": ALERT, "webhook": hook.url, "server": proxy.address, "output": output}
        with Running(tmp_path / "log", door, **flags) as watch:
            watch.until(lambda: len(hook.refused) > 1 and ends_with(output, "answered", "answered"))
        before, hook.status = len(lines(output)), 200
        with Running(tmp_path / "log", door, hall, no_thumbnails=True, **flags) as watch:
            watch.until(lambda: "answered" in kinds(output)[before:])
            watch.stop(signal.SIGTERM)

    assert_every_second_has_one_line(lines(output, "/door"))
    assert not any("thumbnail" in line for line in lines(output)[before:])
    # On a crowded machine, the restart can take so long that the alert ends and begins again.
    assert hook.events[0] == hook.refused[0] and hook.events[-1]["reason"] == "stopped"
    assert [event["event"] for event in hook.events] == ["begin", "end"] * (len(hook.events) // 2)
    assert len({event["id"] for event in hook.events}) == len(hook.events) // 2
    assert "status 503" in watch.log and "s3cret" not in watch.log
    assert not list(output.parent.glob(".*"))


def test_a_frozen_server_costs_only_the_windows_of_max_lag(rtsp, proxy, output, tmp_path):
    door, is_thawed = rtsp.publish("door", clip()), threading.Event()
    proxy.before = lambda *_: is_thawed.wait()
    flags = {"server": proxy.address, "output": output, "concurrency": 1, "max_lag": 0.5}

    def clips():
        return set(output.parent.glob(".day.windows/**/*.mp4"))

    with Running(tmp_path / "log", door, window=0.5, **flags) as watch:
        try:
            seen = set()
            watch.until(lambda: seen.update(clips()) or len(seen - clips()) >= 4)
            watch.until(lambda: "door is behind" in watch.log and len(clips()) <= 4)
        finally:
            is_thawed.set()
        watch.until(lambda: "behind" in kinds(output) and ends_with(output, "answered"))
        watch.stop()
    assert_every_second_has_one_line(lines(output))


@pytest.mark.slow
def test_a_slow_servers_queue_does_not_hide_the_lag(rtsp, proxy, output, tmp_path):
    door, turn, queued = rtsp.publish("door", clip()), threading.Lock(), []

    def serve_one_at_a_time(*_):
        queued.append(proxy.in_flight)
        with turn:
            time.sleep(0.5)

    proxy.before = serve_one_at_a_time
    flags = {"server": proxy.address, "output": output, "window": 0.2, "max_lag": 1}
    with Running(tmp_path / "log", door, no_thumbnails=True, **flags) as watch:
        watch.until(lambda: "behind" in kinds(output) and kinds(output).count("answered") > 5)
        watch.stop()
    assert max(queued) <= 4
    assert_every_second_has_one_line(lines(output))


@pytest.mark.slow
def test_it_records_until_a_server_comes_and_nothing_is_still_before_an_answer(
    rtsp, server, output, tmp_path
):
    door = rtsp.publish("door", film([scene(0, (96, 64))] * 20))
    flags = {"server": f"unix:{tmp_path}/gateway", "output": output, "skip_still": True}
    with Running(tmp_path / "log", door, max_lag=2, **flags) as watch:
        watch.until(lambda: kinds(output).count("behind") >= 2)
        with GatewayProxy(server.gateway, tmp_path / "gateway"):
            watch.until(lambda: "still" in kinds(output))
            watch.stop()
    assert kinds(output).index("answered") < kinds(output).index("still")
    assert "Waiting for the server" in watch.log
    assert_every_second_has_one_line(lines(output))
