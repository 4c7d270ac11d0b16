import json
import shutil

import pytest

from tandem import BatchError
from tandem.export.lines import current_lines
from tests.released.stored_model import STORED_JOB
from tests.tandem.export.stored import ERROR, line, window, write_job


@pytest.fixture
def results(tmp_path):
    return tmp_path / "job.jsonl"


def read(*paths, columns=("path",)):
    with current_lines(paths) as lines:
        values = [" ".join(str(each.columns.get(name)) for name in columns) for each in lines]
    assert len(values) == lines.count
    return values, lines


def test_lines_and_errors_come_in_the_inputs_order_and_then_by_time(results, caplog):
    stored = [window("a", 2, 3), line("gone"), line("c"), window("a", 0, 3)]
    stored += [window("a", 1, 3, error=ERROR), line("b", error=ERROR)]
    write_job(results, stored, {2: "c", 9: "a", 10: "b"}, window=5)
    values, lines = read(results, columns=("path", "start_s"))
    assert values == [
        *("c.mp4 None", "a.mp4 0.0", "a.mp4 5.0", "a.mp4 10.0", "b.mp4 None", "gone.mp4 None")
    ]
    assert (lines.failed, lines.unfinished_rows) == (2, 0)
    assert "have left the input: 1" in caplog.text


def test_only_current_lines_are_read(results, caplog):
    stored = [window("a", 0, 1, revision=2, caption="new"), window("a", 1, 3, revision=1)]
    stored += [window("a", 2, 3, error=ERROR), line("b"), line("b"), line("b", error=ERROR)]
    write_job(results, stored, "ab")
    results.with_suffix(".replaced.jsonl").write_text(json.dumps(line("c")) + "\n")
    values, lines = read(results, columns=["caption"])
    assert (values, lines.failed, lines.unfinished_rows) == (["new", "about b"], 0, 0)
    assert "has another: 2" in caplog.text


@pytest.mark.parametrize("tail", [b'{"path": "c.mp4", "caption": "\xc3', b"\0" * 9])
def test_a_killed_job_has_its_unfinished_rows_counted(results, tail):
    write_job(results, [line("a"), window("b", 1, 2), window("gone", 0, 2)], "abcd")
    results.write_bytes(results.read_bytes() + tail)
    values, lines = read(results)
    assert (values, lines.unfinished_rows) == (["a.mp4", "b.mp4", "gone.mp4"], 3)


def test_a_running_job_does_not_change_what_is_read(results):
    write_job(results, [line("a"), line("b", error=ERROR)], "abc")
    with current_lines([results]) as lines:
        before = list(lines)
        with results.open("a") as file:
            file.write(json.dumps(line("c")) + "\n")
        write_job(results.with_name("new.jsonl"), [line("c")]).replace(results)
        assert list(lines) == before
        results.with_suffix(".errors.jsonl").write_text("")
        with pytest.raises(BatchError, match="was rewritten while it was read"):
            list(lines)


def test_a_file_that_an_editor_saved_is_read(results):
    write_job(results, [line("b"), line("a")], "ab")
    results.write_bytes(b"\xef\xbb\xbf" + results.read_bytes().replace(b"\n", b"\r\n\r\n").strip())
    assert read(results)[0] == ["a.mp4", "b.mp4"]


@pytest.mark.parametrize("text", ['{"path": \n', "[1]\n", '{"path": "b.mp4"}', "b.mp4"])
def test_a_damaged_or_foreign_line_is_named(results, text):
    write_job(results, [line("a")], "a")
    results.write_text(results.read_text() + text)
    with pytest.raises(BatchError, match=r"job\.jsonl, line 2 is damaged"):
        read(results)


def test_a_job_of_the_first_release_is_sorted_by_file_and_time(tmp_path, caplog):
    folder = shutil.copytree(STORED_JOB / "job", tmp_path / "job")
    values, lines = read(folder / "out.jsonl", columns=("id", "start_s"))
    assert values[:5] == ["4 0.0", "4 4.0", "2 None", "3 None", "1 None"]
    assert [v for v in values if v[0] == "5"] == [f"5 {2.0 * index}" for index in range(12)]
    assert (lines.count, lines.failed, lines.unfinished_rows) == (27, 1, 2)
    assert "`tandem batch` command again" in caplog.text


def test_times_as_people_write_them_are_sorted_as_times(results):
    times = ["1:30", "9,5", "100"]
    write_job(results, [line(time, path="a.mp4", start_s=time) for time in times])
    assert read(results, columns=["start_s"])[0] == ["9,5", "1:30", "100"]


def test_a_failed_rows_own_times_are_not_mixed_with_those_of_windows(results):
    stored = [window("a", 0, 1, input_start_s="0:00"), line("b", start_s="0:07", error=ERROR)]
    write_job(results, stored, "ab", window=5)
    assert read(results, columns=("input_start_s", "start_s"))[0] == ["0:00 0.0", "0:07 None"]


def test_cameras_lines_are_sorted_by_source_and_time(results, caplog):
    starts = [("yard", 10), ("door", 100), ("yard", 0), ("door", 20)]
    stored = [
        {"source": name, "start_s": s, "end_s": s + 10, "skipped": "still"} for name, s in starts
    ]
    write_job(results, stored, column=None, window=10)
    values, lines = read(results, columns=("source", "start_s"))
    assert (values, lines.unfinished_rows) == (["door 20", "door 100", "yard 0", "yard 10"], 0)
    assert not caplog.text


def test_shards_are_merged_even_if_a_pattern_matches_their_errors(tmp_path, caplog):
    write_job(tmp_path / "0.jsonl", [line("a"), line("c")], {0: "c", 2: "a"}, shard="0/3")
    write_job(tmp_path / "2.jsonl", [line("d", error=ERROR)], {1: "d", 4: "e"}, shard="2/3")
    values, lines = read(*tmp_path.glob("*.jsonl"), tmp_path / "0.jsonl")
    assert (values, lines.unfinished_rows) == (["c.mp4", "d.mp4", "a.mp4"], 1)
    assert "Of 3 shards, these were not given: 1" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "is not a shard"),
        ({"shard": "0/2"}, "is shard 0/2"),
        ({"shard": "1/4"}, "is shard 1/4"),
        ({"shard": "1/2", "prompt": "Other?"}, "has another --prompt"),
    ],
)
def test_different_jobs_are_not_merged(results, settings, message):
    write_job(results, [line("a")], "a", shard="0/2")
    with pytest.raises(BatchError, match=message):
        read(results, write_job(results.with_name("other.jsonl"), [line("a")], "a", **settings))
