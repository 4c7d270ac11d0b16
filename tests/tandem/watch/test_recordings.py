"""`tandem watch` on files, whose windows are the same in every run."""

import json
import resource
import threading
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tandem.cli import commands
from tandem.watch.sources.types import Position
from tandem.watch.store import alert_events
from tandem.watch.store.state import State
from tandem_core import errors
from tests.support.media.drawing import film
from tests.support.messages import scene
from tests.support.servers.stores import WebServer
from tests.tandem.batch import jobs
from tests.tandem.batch.gateway_proxy import hang
from tests.tandem.batch.jobs import run
from tests.tandem.watch.watching import (
    ALERT,
    Running,
    assert_every_second_has_one_line,
    command,
    kinds,
    lines,
    script_alerts,
    webhook,
)


def recording(path, seeds):
    """One second of a still picture for each seed."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(film([scene(seed, (96, 64)) for seed in seeds for _ in range(10)]))
    return path


def test_an_alert_holds_through_still_windows_and_keeps_its_clip(proxy, output, tmp_path):
    video = recording(tmp_path / "a;b $(c).mp4", [0, 0, 1, 1, 1, 2, 3])
    script_alerts(proxy, iter([0.2, 0.8, 0.1, 0.9]).__next__)
    with webhook() as hook:
        flags = {"alert": ALERT, "skip_still": True, "webhook": hook.url, "concurrency": 1}
        flags |= {"keep_clips": tmp_path / "clips", "server": proxy.address, "output": output}
        first = run(command(video.name, **flags), cwd=tmp_path)
        found = lines(output)
        again = run(command(video, **flags))

    assert (first.returncode, again.returncode) == (0, 0), first.stderr + again.stderr
    assert lines(output) == found
    assert_every_second_has_one_line(found)
    assert {line["source"] for line in found} == {str(video)}
    assert [line.get("skipped") for line in found] == [
        None,
        "still",
        None,
        *["still"] * 2,
        None,
        None,
    ]
    assert [line["alerts"]["person"] for line in found] == [0.2, 0.2, 0.8, 0.8, 0.8, 0.1, 0.9]
    assert len(proxy.requested_files) == 4 * 2
    assert all(5 <= at < 6 for at in found[5]["timestamps_s"]) and found[5]["timestamps_s"]

    kept = [output.parent / line["clip"] for line in found if "clip" in line]
    assert [path.resolve() for path in kept] == sorted((tmp_path / "clips").iterdir())
    assert len(kept) == 2 and not set(kept[0].name) & set(";$( ")
    assert [(e["event"], e["start_s"], e["end_s"], e.get("reason")) for e in hook.events] == [
        ("begin", 2, 3, None),
        ("end", 2, 5, "cleared"),
        ("begin", 6, 7, None),
        ("end", 6, 7, "finished"),
    ]
    ids = [event["id"] for event in hook.events]
    assert ids[0] == ids[1] != ids[2] == ids[3]
    assert (hook.events[0]["caption"], hook.events[0]["probability"]) == (found[2]["caption"], 0.8)
    assert "the alert person begins at 2 s" in first.stderr


def test_an_alert_continues_into_a_folders_next_file_and_ends_if_none_comes(
    proxy, output, tmp_path
):
    first, second = (recording(tmp_path / "in" / f"{seed}.mp4", [seed]) for seed in (1, 2))
    script_alerts(proxy, lambda: 0.9)
    with webhook() as hook:
        flags = {"alert": ALERT, "webhook": hook.url, "server": proxy.address, "output": output}
        later = str(tmp_path / "later")  # Until it exists, the alerts' clock stands still.
        patch = f"""
import os, time, types, tandem.watch.store.alert_events as events
clock = lambda: 100 * time.time() * os.path.exists({later!r})
events.time = types.SimpleNamespace(monotonic=clock)
"""
        with Running(tmp_path / "log", first.parent, patch=patch, **flags) as watch:
            watch.until(lambda: len(lines(output)) == 2)
            watch.until(lambda: hook.events)
            (tmp_path / "later").touch()
            watch.until(lambda: len(hook.events) == 2)
            watch.stop()
    begin, end = hook.events
    assert (begin["id"], begin["source"]) == (end["id"], str(first))
    assert (end["reason"], end["end_source"]) == ("finished", str(second))


def test_a_window_is_not_still_against_one_that_failed(proxy, output, tmp_path):
    calls = count()

    def refuse_the_second(*_):
        if next(calls) == 1:
            raise errors.InvalidMedia("It is broken.")

    proxy.before = refuse_the_second
    video = recording(tmp_path / "a.mp4", [0, 1, 1, 1])
    flags = {"server": proxy.address, "output": output, "skip_still": True, "concurrency": 1}
    assert run(command(video, **flags)).returncode == 1
    [failure] = lines(output.with_suffix(".errors.jsonl"))
    assert (failure["start_s"], failure["error"]["code"]) == (1, "invalid_media")
    assert kinds(output) == ["answered", "answered", "still"]


def test_sources_take_turns_and_files_are_never_behind(proxy, output, tmp_path):
    videos = [recording(tmp_path / name, range(6)) for name in ("a.mp4", "b.mp4")]
    proxy.before, is_open = lambda *_: is_open.wait(), threading.Event()
    flags = {"server": proxy.address, "output": output, "concurrency": 1, "max_lag": 0.01}
    with Running(tmp_path / "log", *videos, **flags) as watch:
        try:
            watch.until(lambda: len(list(output.parent.glob(".day.windows/**/*.mp4"))) >= 4)
        finally:
            is_open.set()
        assert watch.wait() == 0, watch.log
    assert kinds(output) == ["answered"] * 12
    assert "--max-lag has no effect" in watch.log
    assert proxy.requested_files[:4] in (["a.mp4", "b.mp4"] * 2, ["b.mp4", "a.mp4"] * 2)


def test_sources_can_stay_off_the_command_line(proxy, output, tmp_path, monkeypatch):
    video = recording(tmp_path / "front door.mp4", [0])
    with WebServer(dict.fromkeys(("a.ts", "b.ts"), film(10, "mpegts")), has_ranges=False) as web:
        urls = [f"{web.url}/{name}.ts?pwd=hunter 2" for name in "ab"]
        monkeypatch.setenv("TANDEM_SOURCES", f"{video}\r\n\n{' '.join(urls)}\n")
        result = run(command(server=proxy.address, output=output))

    assert result.returncode == 0, result.stderr
    names = {str(video), *(url.replace("hunter 2", "***") for url in urls)}
    assert {line["source"] for line in lines(output)} == names


def test_an_alert_waits_for_a_next_file_as_long_as_the_last(tmp_path, monkeypatch):
    """A plain MP4 can be read only when it is whole, so a recorder's files come far apart."""
    watch = SimpleNamespace(job=SimpleNamespace(alert={"a": "?"}), webhook=None)
    watch.job.alert_threshold, watch.job.caption_name = 0.5, "caption"
    line = {"source": "in/1.mp4", "start_s": 290, "end_s": 300, "alerts": {"a": 0.9}}
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(alert_events, "time", clock)
    with closing(State(tmp_path / "state.db")) as state:
        alerts = alert_events.AlertEvents(watch, state)
        alerts.add(line | {"tandem": {"stream": "in"}})
        state.advance("in/1.mp4", Position(300, is_finished=True))
        for now_s, streams in ((301, ["in"]), (361, [])):
            clock.monotonic = lambda now_s=now_s: now_s
            alerts.end_idle()
            assert state.streams_with_alerts() == streams


def test_each_of_a_recorders_many_cameras_keeps_its_scene(proxy, output, tmp_path):
    video = recording(tmp_path / "still.mp4", [0])
    flags = {"skip_still": True, "server": proxy.address, "output": output}
    (folder := tmp_path / "cameras").mkdir()
    with Running(tmp_path / "log", folder, **flags) as watch:
        watch.until(lambda: "has no video yet" in watch.log)
        for number in (1, 2):
            for camera in range(17):
                (folder / str(camera)).mkdir(exist_ok=True)
                (folder / str(camera) / f"{number}.mp4").hardlink_to(video)
            watch.until(lambda count=17 * number: len(lines(output)) == count)
    assert kinds(output) == ["answered"] * 17 + ["still"] * 17


@pytest.mark.parametrize("damage", ["line after the state", "no state"])
def test_a_kill_doubles_no_line_and_no_event(proxy, output, tmp_path, damage):
    video, state = recording(tmp_path / "a.mp4", range(4)), output.with_suffix(".state.db")
    script_alerts(proxy, iter([0.1, 0.2, 0.9, 0.1]).__next__)
    proxy.before = lambda _, context: len(proxy.requested_files) == 2 and hang(context)
    with webhook() as hook:
        flags = {"alert": ALERT, "prompt": False, "webhook": hook.url, "concurrency": 1}
        flags |= {"server": proxy.address, "output": output}
        with Running(tmp_path / "log", video, **flags) as watch:
            watch.until(lambda: len(proxy.requested_files) == 2 and lines(output))
        next_line = lines(output)[0] | {"start_s": 1, "end_s": 2, "alerts": {"person": 0.7}}
        with output.open("a") as file:
            file.write(json.dumps(next_line) + '\n{"source": "half a li')
        if damage == "no state":
            for path in output.parent.glob(f"{state.name}*"):
                path.unlink()
        proxy.before = lambda *_: None
        result = run(command(video, **flags))

    assert result.returncode == 0, result.stderr
    assert [line["alerts"]["person"] for line in lines(output)] == [0.1, 0.7, 0.2, 0.9]
    assert_every_second_has_one_line(lines(output))
    begun = [event["start_s"] for event in hook.events if event["event"] == "begin"]
    assert begun == ([3] if damage == "no state" else [1, 3])


@pytest.mark.slow
def test_an_output_is_only_resumed_by_its_own_command_and_settings(proxy, output, tmp_path):
    video, batch_output = recording(tmp_path / "a.mp4", [0]), tmp_path / "batch.jsonl"
    flags = {"server": proxy.address, "window": 1}

    def refusal(words):
        result = run(words)
        assert result.returncode == 2, result.stderr
        return result.stderr

    assert "--max-tokens" in refusal(command(video, output=output, max_tokens=10**6, **flags))
    assert run(command(video, output=output, **flags)).returncode == 0
    assert run(jobs.command(video, output=batch_output, **flags)).returncode == 0
    before = output.read_bytes(), batch_output.read_bytes()
    assert "batch did not write" in refusal(jobs.command(video, output=output, **flags))
    assert "is a batch job's" in refusal(command(video, output=batch_output, **flags))
    assert "--prompt was" in refusal(command(video, output=output, prompt="Other?", **flags))
    assert (output.read_bytes(), batch_output.read_bytes()) == before


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("model", 3, "model has changed"),
        ("key", 2, "With a right key"),
        ("disk", 3, "Cannot write"),
    ],
)
def test_a_fault_that_waiting_cannot_mend_stops_it(proxy, output, tmp_path, fault, status, message):
    def change_the_model(response):
        if fault == "model" and response.HasField("started"):
            response.started.fingerprint = "another"

    def refuse_the_key(*_):
        if fault == "key":
            raise errors.InvalidApiKey("The key is wrong.")
        if fault == "disk":
            resource.prlimit(watch.pid, resource.RLIMIT_FSIZE, (1000, 1000))

    proxy.on_response, proxy.before = change_the_model, refuse_the_key
    video, flags = recording(tmp_path / "a.mp4", range(3)), {"server": proxy.address}
    with Running(tmp_path / "log", video, output=output, **flags) as watch:
        assert (watch.wait(), message in watch.log) == (status, True), watch.log
    assert "Traceback" not in watch.log
    proxy.on_response = proxy.before = lambda *_: None
    assert run(command(video, output=output, **flags)).returncode == 0
    assert [line["start_s"] for line in lines(output)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("in", "Give a question"),
        ("in --ask reason=Why?", "cannot have the name 'reason'"),
        ("in --prompt x --webhook http://127.0.0.1:1", "needs an --alert"),
        ("in --alert a=b --webhook 127.0.0.1/s3cret", "must be an http"),
        ("in --alert a=b --keep-clips in/clips", "watched again"),
        ("in in/a.mp4 --prompt x", "read twice"),
        ("rtsp://a:s3cret@127.0.0.1:1/ rtsp://a:b@127.0.0.1:1/ --prompt x", "Two sources"),
    ],
)
def test_bad_arguments_are_refused_before_a_model_loads(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("tandem.process.lifecycle.set_up_logging", lambda *_: None)
    recording(tmp_path / "in" / "a.mp4", [0])
    result = CliRunner().invoke(commands, ["watch", *words.split(), "--output=day.jsonl"])
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert "s3cret" not in result.output
    assert list(tmp_path.iterdir()) == [tmp_path / "in"]
