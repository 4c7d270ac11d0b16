"""Resuming a job: no row is lost or done twice, and changed settings are refused."""

import json
import shutil
from pathlib import Path

import pytest

from tandem import Client
from tandem.batch import BatchError
from tests.tandem.batch.jobs import ids, lines, pictures, write_rows

FORMAT_1 = Path(__file__).parent / "format_1"


def test_a_manifest_may_be_added_to_reordered_and_have_other_columns_edited(caption, output):
    first, second = ({"id": number, "path": "0.png"} for number in (0, 1))
    caption([first])
    caption([second, first])
    assert ids(output) == [0, 1]

    caption([first, second, first])
    assert ids(output) == [0, 0, 1]

    report = caption([row | {"label": "new"} for row in (second, first, first)])
    assert (ids(output), report.resumed) == ([0, 0, 1], 3)


@pytest.mark.parametrize("path", ["0.png", "page.png"])
@pytest.mark.parametrize("name", ["id", "Clip ID"])
def test_a_new_row_does_not_take_the_line_of_an_edited_row(caption, output, errors, name, path):
    caption([{name: 1, "path": path, "note": "a"}])
    for _ in range(2):
        caption([{name: 2, "path": path, "note": "a"}, {name: 1, "path": path, "note": "b"}])
        assert [line[name] for line in lines(output) + lines(errors)] == [1, 2]


def test_rows_that_cannot_be_told_apart_are_all_captioned(caption, output):
    caption([{"who": "x", "path": "0.png", "note": "a"}])
    caption(
        [{"who": "y", "path": "0.png", "note": "a"}, {"who": "x", "path": "0.png", "note": "b"}]
    )
    assert sorted(line["who"] + line["note"] for line in lines(output)) == ["xa", "xb", "ya"]


def test_renumbered_rows_keep_their_lines(caption, output):
    caption([{"id": number, "path": "0.png"} for number in (1, 2)])
    report = caption([{"id": number, "path": "0.png"} for number in (11, 12)])
    assert (ids(output), report.resumed) == ([1, 2], 2)


def test_a_row_that_asks_something_else_is_a_new_row(caption, output, caplog):
    caption(pictures(2))
    report = caption([{"id": 0, "path": "0.png"}, {"id": 1, "path": "1.png", "prompt": "Why?"}])
    assert (ids(output), report.captioned, report.resumed) == ([0, 1, 1], 2, 1)
    assert "in the output but no longer in the input: 1" in caplog.text


def test_a_folder_may_gain_files_but_not_be_swapped(caption, folder, output):
    (shots := folder / "monday").mkdir()
    shutil.copy(folder / "5.png", shots)
    caption(source=shots)
    shutil.copy(folder / "1.png", shots)
    caption(source=shots)
    assert [line["path"] for line in lines(output)] == ["5.png", "1.png"]

    other = shutil.copytree(shots, folder / "tuesday")
    with pytest.raises(BatchError, match=r"--media-root was .*monday and is now .*tuesday"):
        caption(source=other)
    shots.rename(folder / "archive")
    with pytest.raises(BatchError, match=r"edit media_root in .*out\.job\.json"):
        caption(source=other)
    settings = folder / "out.job.json"
    settings.write_text(settings.read_text().replace("/monday", "/tuesday"))
    assert caption(source=other).resumed == 2


def test_a_job_may_move_as_a_whole(caption, folder):
    caption(pictures(1))
    moved = folder.rename(folder.with_name("moved"))
    assert caption(source=moved / "in.jsonl", to=moved / "out.jsonl").resumed == 1


@pytest.mark.parametrize(("window", "advice"), [(None, "--skip-done"), (9, "begin again")])
def test_results_without_their_settings_get_advice_that_works(caption, folder, window, advice):
    caption([{"path": "clip.mp4"}], window=window)
    (folder / "out.job.json").unlink()
    with pytest.raises(BatchError, match=advice):
        caption(window=window)


def test_only_missing_windows_are_done_again(caption, proxy, output):
    caption([{"path": "clip.mp4"}] * 2, window=2)
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:-2]))
    caption(window=2, via=proxy.address)
    assert len(proxy.requested_files) == 2
    assert sorted(line["start_s"] for line in lines(output)) == [0, 0, 2, 2, 4, 4]

    kinds = set()
    proxy.on_response = lambda response: kinds.add(response.WhichOneof("message"))
    assert caption(window=2, via=proxy.address).resumed == 6
    assert "tokenized" not in kinds, "a finished video must not be probed again"


@pytest.mark.parametrize("lost_bytes", [1, 2, 300])
@pytest.mark.parametrize("zeros", [b"", b"\0" * 50])
def test_a_partial_last_line_is_repaired(caption, output, errors, lost_bytes, zeros):
    caption([*pictures(2), {"id": 2, "path": "absent.png", "note": "猫" * 99}])
    for file in (output, errors):
        file.write_bytes(file.read_bytes()[:-lost_bytes] + zeros)
    caption()
    assert (ids(output), ids(errors)) == ([0, 1], [2])


def test_a_damaged_line_elsewhere_is_named(caption, output):
    caption(pictures(3))
    first, second, third = output.read_text().splitlines(keepends=True)
    output.write_text(first + second[:40] + "\n" + third)
    with pytest.raises(BatchError, match="line 2: this line is damaged"):
        caption()


def test_failures_stay_until_they_are_retried(caption, folder, output, errors):
    rows = [*pictures(1), {"id": 1, "path": "late.png"}, {"id": 2, "path": "page.png"}]
    caption(rows)
    shutil.copy(folder / "1.png", folder / "late.png")
    assert caption().failed == 2
    assert (ids(output), ids(errors)) == ([0], [1, 2])
    assert caption(retry_failed=True).failed == 1
    assert (ids(output), ids(errors)) == ([0, 1], [2])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"prompt": "Why?"}, '--prompt was "Describe it." and is now "Why?"'),
        ({"temperature": 0.5}, "--temperature was 0 and is now 0.5"),
        ({"num_frames": None}, "--num-frames was 2 and is now not set"),
        ({"prompt_column": ""}, '--prompt-column was not set and is now ""'),
        ({"window": 5}, "--window was not set and is now 5"),
        ({"shard": (1, 2)}, '--shard was not set and is now "1/2"'),
    ],
)
def test_changed_settings_are_refused_by_name(caption, output, change, named):
    caption(pictures(1))
    with pytest.raises(BatchError) as refusal:
        caption(pictures(2), **change)
    assert named in str(refusal.value)
    assert ids(output) == [0]
    assert caption(concurrency=1, timeout=99).captioned == 2


def test_another_model_is_refused(caption, folder):
    caption(pictures(1))
    recorded = json.loads((file := folder / "out.job.json").read_text())
    file.write_text(json.dumps(recorded | {"fingerprint": "older"}))
    with pytest.raises(BatchError, match=r"the model was .* \(older\) and is now"):
        caption(pictures(2))


def test_settings_may_change_until_there_is_a_caption(caption, output, errors):
    assert caption([{"id": 0, "path": "clip.mp4"}], start_s=9).failed == 1
    caption(start_s=1)
    assert (ids(output), ids(errors)) == ([0], [])


@pytest.mark.parametrize("name", ["out.jsonl", "out.errors.jsonl"])
@pytest.mark.parametrize("content", ['{"path": "0.png", "caption": "x"}', "notes", "a,b\n1,2\n"])
def test_someone_elses_file_is_left_alone(caption, folder, name, content):
    (folder / name).write_text(content)
    with pytest.raises(BatchError, match=r"did not write this.*--skip-done"):
        caption(pictures(1))
    assert (folder / name).read_text() == content


def test_a_second_run_on_one_output_is_refused(caption, proxy, output):
    refusals = []

    def run_a_second(*_):
        with pytest.raises(BatchError) as refusal:
            caption()
        refusals.append(str(refusal.value))

    proxy.before = run_a_second
    caption(pictures(1), via=proxy.address)
    assert ["Another run is writing" in refusal for refusal in refusals] == [True]
    assert ids(output) == [0]


def test_an_output_that_is_replaced_during_a_run_stops_it(caption, proxy, folder, output):
    proxy.before = lambda *_: Path(shutil.copy(output, folder / "edited")).replace(output)
    with pytest.raises(BatchError, match="was replaced during the run"):
        caption(pictures(1), via=proxy.address)


def test_skip_done_takes_over_another_tools_job(caption, folder, output):
    old = write_rows(
        folder / "old.jsonl",
        [
            {"path": "0.png"},
            {"path": str(folder / "1.png"), "caption": "Done", "prompt": "Its own"},
            {"path": ".\\2.png", "caption": "Done"},
            {"path": "3.png", "caption": ""},
            {"path": "4.png", "caption": "Sorry", "error": "Timeout"},
        ],
    )
    old.write_text(old.read_text() + '{"path": "5.png", "caption": "Do')
    for _ in range(2):
        report = caption([*pictures(6), {"id": 6, "path": "1.png"}], skip_done=old)
        assert (ids(output), report.skipped) == ([0, 3, 4, 5, 6], 2)
    with pytest.raises(BatchError, match=r'--skip-done was "old\.jsonl"'):
        caption()


@pytest.mark.parametrize("name", ["caption", "Caption", "response"])
def test_skip_done_knows_blanks_and_says_when_it_sees_no_captions(caption, folder, caplog, name):
    blanks = [None, float("nan"), " "]
    rows = [row | {name: blank} for row, blank in zip(pictures(3), blanks, strict=True)]
    rows.append({"path": "3.png", name: "Done", "error": float("nan")})
    report = caption(pictures(4), skip_done=write_rows(folder / "old.jsonl", rows))
    expected = (4, True) if name == "response" else (1, False)
    assert (report.skipped, "has no column 'caption'" in caplog.text) == expected


def test_shards_divide_a_job_whatever_its_order(caption, folder):
    def share(index, rows):
        return ids(caption(rows, to=folder / "{shard}.jsonl", shard=(index, 3)).output)

    shares = [share(index, pictures(12)[:: (-1) ** index]) for index in range(3)]
    assert all(shares)
    assert sorted(number for numbers in shares for number in numbers) == list(range(12))
    assert ids(folder / "2-of-3.jsonl") == shares[2]


def test_a_job_in_version_1_of_the_format_resumes(caption, proxy, address, folder, output, errors):
    """The files in format_1 must never change, because users have jobs like them."""
    shutil.copytree(FORMAT_1, folder, dirs_exist_ok=True)
    before, settings = output.read_text(), folder / "out.job.json"
    with Client(address) as client:
        settings.write_text(settings.read_text().replace("TINY", client.describe().fingerprint))
    report = caption(via=proxy.address, window=2, overlap=0.5, shard=(1, 2))

    added = lines(output)[before.count("\n") :]
    assert output.read_text().startswith(before)
    assert sorted((line["id"], line.get("start_s")) for line in added) == [(2, 1.5), (6, None)]
    assert (report.resumed, ids(errors)) == (7, [3])
    # A new line has the stored lines' fields in their order, and only adds `warnings`.
    assert [line.pop("warnings") for line in added] == [[], []]
    assert {tuple(line) for line in added} <= {
        tuple(line) for line in lines(FORMAT_1 / "out.jsonl")
    }


def test_row_keys_and_shards_are_those_of_version_1(caption, folder, output, errors):
    """The test above could miss a changed key, because resuming treats it as an edited row."""

    def stamps(*files):
        every = [line for file in files for line in lines(file)]
        return {(line["id"], *(line["tandem"] | {"files": None}).values()) for line in every}

    shutil.copy(FORMAT_1 / "in.jsonl", folder)
    caption(window=2, overlap=0.5, shard=(1, 2))
    assert stamps(output, errors) > stamps(FORMAT_1 / "out.jsonl", FORMAT_1 / "out.errors.jsonl")
    assert set(ids(output)) == {1, 2, 4, 5, 6}


def test_a_later_version_of_the_format_is_refused(caption, output):
    caption(pictures(1))
    output.write_text(output.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(BatchError, match="version 2 of the format"):
        caption()


def test_the_system_message_and_the_choices_are_sent_and_stored(caption, client, folder, output):
    options = {"prompt": "Is it?", "system": "Be brief.", "ignore_eos": False, "max_tokens": 9}
    caption(pictures(1), choices=("yes", "no"), **options)
    [line] = lines(output)
    counted = client.tokenize("Is it?", folder / "0.png", system="Be brief.", detail="low")
    assert line["caption"] in ("yes", "no") and line["usage"]["prompt_tokens"] == counted.count
    with pytest.raises(BatchError, match="choices was"):
        caption(choices=["yes", "never"], **options)
