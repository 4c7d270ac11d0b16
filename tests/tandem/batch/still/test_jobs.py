"""`--skip-still` in a job."""

import threading

import pytest

from tandem import InvalidMedia
from tandem.batch import BatchError
from tests.support.media.drawing import film
from tests.support.patience import PATIENCE_S
from tests.tandem.batch.jobs import command, lines, run, write_rows
from tests.tandem.batch.still.footage import story

SETTINGS = {"window": 1, "skip_still": True, "alert": {"person": "Is there a person?"}}
ROWS = [{"path": "room.ts", "skipped": "mine"}]


@pytest.fixture(autouse=True)
def video(folder):
    (folder / "room.ts").write_bytes(film(story("...eppl..."), "mpegts", rate=5))
    write_rows(folder / "in.jsonl", ROWS)
    return folder / "room.ts"


def in_order(output):
    names = ("start_s", "end_s", "skipped", "caption", "alerts", "input_skipped")
    found = sorted(lines(output), key=lambda line: line["start_s"])
    return [{name: line[name] for name in names if name in line} for line in found]


def marks(output):
    return "".join("-" if line.get("skipped") == "still" else "A" for line in in_order(output))


def test_still_windows_get_a_line_and_no_request(caption, proxy, output):
    both = threading.Barrier(2, timeout=PATIENCE_S)
    # The first window is held until the next that is not still has been sent.
    proxy.before = lambda *_: len(proxy.requested_files) <= 2 and both.wait()
    report = caption(via=proxy.address, **SETTINGS)
    assert marks(output) == "A--AA-AA--"
    assert (report.captioned, report.still, len(proxy.requested_files)) == (5, 5, 10)
    first, second, *_ = in_order(output)
    held = {"skipped": "still", "alerts": first["alerts"], "input_skipped": "mine"}
    assert second == {"start_s": 1, "end_s": 2, **held}

    again = caption(**SETTINGS)
    assert (again.captioned, again.still, again.resumed) == (5, 5, 10)
    with pytest.raises(BatchError, match="--skip-still was true"):
        caption(**SETTINGS | {"skip_still": False})


def test_a_run_that_was_stopped_or_whose_file_grew_ends_as_one_run_does(caption, output, video):
    whole = video.read_bytes()
    caption(**SETTINGS)
    expected, written = in_order(output), output.read_text().splitlines(keepends=True)
    for kept in (1, 6):
        output.write_text("".join(written[:kept]))
        caption(**SETTINGS)
        assert in_order(output) == expected

    output.unlink()
    video.write_bytes(whole[: len(whole) // 188 * 9 // 10 * 188])
    caption(**SETTINGS)
    assert len(lines(output)) < len(expected)
    video.write_bytes(whole)
    caption(**SETTINGS)
    # The captions differ, because this model's prompt has the video's length.
    for found, calm in zip(in_order(output), expected, strict=True):
        assert found | {"caption": ""} == calm | {"caption": ""}


def test_a_still_window_has_the_stored_alerts_of_its_scene(caption, output):
    caption(**SETTINGS)
    first = next(line for line in lines(output) if line["start_s"] == 0)
    write_rows(output, [first | {"alerts": {"person": 0.875}}])
    caption(**SETTINGS)
    held = [line["alerts"] == {"person": 0.875} for line in in_order(output)]
    assert held == [True] * 3 + [False] * 7


def test_the_next_window_is_answered_if_one_fails(caption, proxy, output, errors):
    def fail_first(*_):
        if len(proxy.requested_files) == 1:
            raise InvalidMedia("It is damaged.")

    proxy.before = fail_first
    report = caption(via=proxy.address, concurrency=1, **SETTINGS)
    assert [line["start_s"] for line in lines(errors)] == [0]
    assert (marks(output), report.failed) == ("A-AA-AA--", 1)


def test_a_dry_run_counts_still_windows(folder, output, address):
    flags = {"window": 1, "skip_still": True, "dry_run": True}
    shown = run(command(folder / "in.jsonl", output=output, server=address, **flags)).stdout
    assert "5 captions" in shown
    assert "5 more windows would be skipped as still" in shown


def test_it_needs_windows(caption):
    with pytest.raises(BatchError, match="--skip-still needs --window"):
        caption(skip_still=True)
