"""A file that has grown or was replaced is done again, and each window keeps one line."""

import hashlib
import os
import shutil
import time

import pytest

from tandem.batch import BatchError
from tests.support.media.drawing import film
from tests.tandem.batch.jobs import ids, lines, pictures

ROWS = [{"id": 0, "path": "camera.ts"}]


@pytest.fixture(scope="module")
def first_seconds():
    """Returns the start of a 9 s recording, as its recorder has written it so far."""
    settings = {"container": "mpegts", "options": {"tune": "zerolatency"}}
    whole = film(90, **settings)

    def first_seconds(seconds):
        start = film(10 * seconds, **settings)
        assert whole.startswith(start)
        return start

    return first_seconds


def spans(output):
    return sorted((line["start_s"], round(line["end_s"])) for line in lines(output))


def test_a_line_records_its_files_version(caption, folder, output):
    caption(pictures(1))
    data = (folder / "0.png").read_bytes()
    [version] = lines(output)[0]["tandem"]["files"]
    assert (version["size"], version["sha256"]) == (len(data), hashlib.sha256(data).hexdigest())


def test_a_replaced_file_is_done_again_and_a_copied_or_deleted_one_is_not(
    caption, proxy, folder, output, errors
):
    caption([*pictures(3), {"id": 3, "path": "page.png"}])
    output.chmod(0o640)
    before = {line["id"]: line for line in lines(output) + lines(errors)}
    shutil.copyfile(folder / "9.png", folder / "0.png")
    os.utime(folder / "1.png", (0, 0))
    (folder / "2.png").unlink()
    shutil.copyfile(folder / "8.png", folder / "page.png")

    report = caption(via=proxy.address)
    assert sorted(proxy.requested_files) == ["0.png", "page.png"]
    assert (ids(output), ids(errors)) == ([0, 1, 2, 3], [])
    assert (report.captioned, report.failed, report.changed) == (4, 0, 2)
    assert lines(folder / "out.replaced.jsonl") == [before[3], before[0]]
    assert output.stat().st_mode & 0o777 == 0o640
    assert caption().resumed == 4


def test_a_file_of_the_same_size_with_other_content_is_done_again(caption, folder):
    file = folder / "0.png"
    data = file.read_bytes()
    file.write_bytes(data + b"a")
    caption(pictures(1))
    file.write_bytes(data + b"b")
    os.utime(file, (1, 1))
    assert caption().changed == 1


def test_a_recording_that_grows_is_done_from_its_last_window(
    caption, proxy, folder, output, first_seconds
):
    for seconds, requests, expected in [
        (3, 2, [(0, 2), (2, 3)]),
        (4, 1, [(0, 2), (2, 4)]),
        (9, 4, [(0, 2), (2, 4), (4, 6), (6, 8), (8, 9)]),
        (9, 0, [(0, 2), (2, 4), (4, 6), (6, 8), (8, 9)]),
        (3, 2, [(0, 2), (2, 3)]),
    ]:
        (folder / "camera.ts").write_bytes(first_seconds(seconds))
        proxy.requested_files.clear()
        report = caption(ROWS, window=2, via=proxy.address)
        assert (len(proxy.requested_files), spans(output)) == (requests, expected)
        assert report.captioned == len(expected)


def test_a_longer_recording_of_something_else_is_done_whole(caption, folder, output, first_seconds):
    (folder / "camera.ts").write_bytes(first_seconds(5))
    caption(ROWS, window=2)
    (folder / "camera.ts").write_bytes(film(70, "mpegts"))
    assert caption(window=2).resumed == 0
    assert spans(output) == [(0, 2), (2, 4), (4, 6), (6, 7)]


def test_growth_during_a_run_is_found_by_the_next(caption, proxy, folder, output, first_seconds):
    (file := folder / "camera.ts").write_bytes(first_seconds(3))

    def grow(*_):
        with file.open("ab") as recording:
            recording.write(first_seconds(5)[recording.tell() :])

    proxy.before = grow
    caption(ROWS, window=2, via=proxy.address, concurrency=1)
    assert spans(output) == [(0, 2), (2, 3)]
    caption(window=2)
    assert spans(output) == [(0, 2), (2, 4), (4, 5)]


def test_the_output_stays_locked_after_lines_were_replaced(caption, proxy, folder):
    caption(pictures(1))
    shutil.copyfile(folder / "9.png", folder / "0.png")
    refusals = []

    def run_a_second(*_):
        with pytest.raises(BatchError, match="Another run") as refusal:
            caption()
        refusals.append(refusal)

    proxy.before = run_a_second
    caption(via=proxy.address)
    assert len(refusals) == 1


def test_min_age_leaves_new_files_for_the_next_run(caption, folder, output, errors):
    def age(name, days):
        os.utime(folder / name, (time.time() - 86400 * days,) * 2)

    age("0.png", 2)
    age("1.png", 0)
    age("2.png", -400)  # A camera with a wrong clock.
    report = caption(pictures(3), min_age=86400)
    assert (ids(output), ids(errors), report.deferred) == ([0, 2], [], 1)

    shutil.copyfile(folder / "9.png", folder / "0.png")
    age("1.png", 2)
    report = caption(min_age=86400)
    assert (ids(output), report.deferred, report.changed) == ([0, 1, 2], 1, 0)
    age("0.png", 3)
    assert caption(min_age=86400).changed == 1
