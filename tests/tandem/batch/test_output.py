"""The lines that a job writes."""

import asyncio
import json
import os
import random
import shutil
import sys

import pytest

from tandem import Client, Media
from tandem.batch import BatchError
from tandem.batch.inputs.windows import windows_of
from tests.support.media.damaging import zeroed
from tests.support.media.drawing import film
from tests.support.messages import clip
from tests.support.tiers.cluster import eventually
from tests.tandem.batch.jobs import SHORT_CAPTIONS, ids, lines, pictures, run, write_rows


def direct(address, file, prompt=SHORT_CAPTIONS["prompt"], **media_options):
    options = {name: value for name, value in SHORT_CAPTIONS.items() if name != "prompt"}
    with Client(address) as client:
        return client.ask(prompt, Media(file, **media_options), **options)


def test_a_line_is_the_row_and_the_answer_to_what_it_asked(caption, address, folder, output):
    row = {"id": "猫", "path": "clip.mp4", "prompt": "What moves?", "start_s": 1, "end_s": 3}
    report = caption([row])
    expected = direct(address, folder / "clip.mp4", "What moves?", start_s=1, end_s=3)
    assert expected.text != direct(address, folder / "clip.mp4").text

    [line] = lines(output)
    assert list(line) == [
        *row,
        "caption",
        "finish_reason",
        "usage",
        "timestamps_s",
        "timings",
        "warnings",
        "tandem",
    ]
    assert line.items() >= (row | {"caption": expected.text, "timestamps_s": [1.5, 2.5]}).items()
    assert line["usage"]["prompt_tokens"] == expected.usage.prompt_tokens == report.prompt_tokens
    assert line["timings"]["total_s"] > 0
    assert (line["finish_reason"], report.cut_short) == ("length", 1)
    assert "猫" in output.read_text()


@pytest.mark.parametrize(
    ("second", "code"),
    [
        ({"path": "page.png"}, "invalid_media"),
        ({"path": "absent.png"}, "invalid_media"),
        ({"path": "1.png", "prompt": "Too long. " * 2000}, "context_length_exceeded"),
        ({"path": "clip.mp4", "start_s": 9}, "invalid_request"),
    ],
)
def test_a_bad_second_item_gives_two_captions_and_one_error(caption, output, errors, second, code):
    rows = pictures(3)
    rows[1] |= second
    report = caption(rows)
    [failure] = lines(errors)
    assert (ids(output), report.captioned, report.failed) == ([0, 2], 2, 1)
    assert failure.items() >= rows[1].items()
    assert failure["error"]["code"] == code


def test_results_are_written_as_they_finish(caption, proxy, output):
    def hold_the_first(name, _):
        if name == "0.png":
            eventually(lambda: output.read_text().count("\n") == 11)

    proxy.before = hold_the_first
    caption(pictures(12), via=proxy.address)
    assert [line["id"] for line in lines(output)][11:] == [0]


def test_odd_values_come_through_as_they_were_spelled(caption, folder, output):
    own = (
        f'{{"path": "0.png", "id": {"9" * 5000}, "price": 1.10, "far": 1e400, "zero": -0.0, '
        '"none": NaN, "deep": [{"": [true, null, 0.1000000000000000055511]}], '
        '"text": "\\ud83d \\u2028 \\u001b"'
    )
    (folder / "in.jsonl").write_text(own + "}\n")
    caption()
    assert output.read_text().startswith(own + ', "caption": ')
    assert caption().resumed == 1


def test_no_column_of_a_row_is_overwritten(caption, output):
    row = {"path": "0.png", "caption": "mine", "error": "a", "input_error": "b", "usage": "c"}
    with pytest.raises(BatchError, match=r"line 1: .* 'caption' already.* --caption-column"):
        caption([row])
    assert not output.exists()

    caption(caption_column="summary")
    [line] = lines(output)
    kept = {"caption": "mine", "input_input_error": "a", "input_error": "b", "input_usage": "c"}
    assert line.items() >= kept.items()
    assert line["summary"]
    assert caption(caption_column="summary").failed == 0


def test_a_name_that_is_not_utf8_is_captioned_once_and_printed_harmlessly(
    caption, folder, output, capsys
):
    (shots := folder / "shots").mkdir()
    shutil.copy(folder / "0.png", shots / os.fsdecode(b"caf\xe9.png"))
    (shots / "\x1b[2J.png").touch()
    caption(source=shots)
    assert [os.fsencode(line["path"]) for line in lines(output)] == [b"caf\xe9.png"]
    assert "Failed: " in (stderr := capsys.readouterr().err)
    assert "\\x1b[2J.png" in stderr
    assert "\x1b" not in stderr
    assert caption(source=shots).resumed == 2


def test_windows_cover_a_recording_that_is_uploaded_once(caption, proxy, address, folder, output):
    (folder / "new.mp4").write_bytes(clip(random.getrandbits(32), frames=50))
    rows = [{"path": "new.mp4"}, {"path": "0.png"}]
    caption(rows[:1], via=proxy.address, window=2, overlap=0.5)
    assert proxy.uploads == 1
    windows = sorted(lines(output), key=lambda line: line["start_s"])
    assert [(w["start_s"], w["end_s"]) for w in windows] == [(0, 2), (1.5, 3.5), (3, 5)]
    assert [w["timestamps_s"] for w in windows] == [[0.5, 1.5], [2, 3], [3.5, 4.5]]
    assert windows[1]["caption"] == direct(address, folder / "new.mp4", start_s=1.5, end_s=3.5).text

    caption(rows, window=2, overlap=0.5)
    assert [line["path"] for line in lines(output) if "start_s" not in line] == ["0.png"]


def test_windows_stay_within_a_rows_own_times(caption, output):
    caption([{"path": "clip.mp4", "start_s": 2, "end_s": 60}], window=2)
    spans = [(w["input_start_s"], w["start_s"], w["end_s"]) for w in lines(output)]
    assert sorted(spans) == [(2, 2, 4), (2, 4, 5)]


@pytest.mark.parametrize(
    ("end_s", "ends_s"), [(3, [3]), (20, [10, 20]), (20.02, [10, 20.02]), (21, [10, 20, 21])]
)
def test_the_last_window_ends_with_the_video_and_is_never_tiny(end_s, ends_s):
    assert [window.end_s for window in windows_of(0, end_s, 10, 0)] == ends_s


def test_captions_follow_a_schema(caption, output):
    schema = {"enum": ["day", "night"]}
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    caption(pictures(2), response_format=response_format, max_tokens=20)
    assert [json.loads(line["caption"]) in schema["enum"] for line in lines(output)] == [True, True]


def test_a_job_runs_inside_an_event_loop_and_off_the_main_thread(caption, output):
    async def notebook():
        caption(pictures(1))
        await asyncio.to_thread(caption, pictures(2))

    asyncio.run(notebook())
    assert ids(output) == [0, 1]


def test_a_script_runs_a_job_quietly_and_without_torch(address, folder, output):
    script = (
        "import sys, tandem\n"
        "with tandem.Client(sys.argv[1]) as client:\n"
        "    report = tandem.run_batch(\n"
        "        client, *sys.argv[2:], prompt='Hi', max_tokens=1, progress=False)\n"
        "print(report.captioned, 'torch' in sys.modules)"
    )
    source = write_rows(folder / "in.jsonl", pictures(1))
    ran = run([sys.executable, "-c", script, address, source, output])
    assert (ran.stdout, ran.stderr) == ("1 False\n", "")


def test_a_damaged_files_line_has_warnings_and_every_run_counts_it(caption, folder, output, capsys):
    (folder / "bad.mp4").write_bytes(zeroed(film(40), [14]))
    rows = [{"id": 0, "path": "bad.mp4"}, {"id": 1, "path": "0.png", "warnings": "its own"}]
    assert [caption(rows).warned for _ in range(2)] == [1, 1]
    assert "Captions with warnings about their media: 1" in capsys.readouterr().err
    damaged, intact = sorted(lines(output), key=lambda line: line["id"])
    assert "The video is damaged" in damaged["warnings"][0]
    assert (intact["warnings"], intact["media_warnings"]) == ("its own", [])
