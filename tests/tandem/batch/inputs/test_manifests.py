"""Reading manifests and folders, in the many forms that people and spreadsheets save."""

import os
import threading

import pytest

from tandem.batch import BatchError
from tandem.batch.files.local import find
from tandem.batch.inputs.rows import read_rows
from tandem_core.errors import InvalidMedia
from tests.support.tiers.cluster import PATIENCE_S

CSV = "id,video_path,prompt,start_s\n1,a.mp4,Что это?,1.5\n2,猫/b.mp4,,\n"
JSONL = (
    '{"id": 1, "video_path": "a.mp4", "prompt": "Что это?", "start_s": 1.5}\n'
    '{"id": 2, "video_path": "猫/b.mp4", "prompt": null}\n'
)
ASKED = [("a.mp4", "Что это?", 1.5), ("猫/b.mp4", None, None)]


def read(tmp_path, content, column=None):
    path = tmp_path / "manifest"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(path, column)[1])


@pytest.mark.parametrize("text", [CSV, JSONL], ids=["csv", "jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n\n"])
def test_encodings_and_line_endings_make_no_difference(tmp_path, text, encoding, ending):
    rows = read(tmp_path, text.replace("\n", ending).encode(encoding))
    assert [(row.path, row.prompt, row.start_s) for row in rows] == ASKED


@pytest.mark.parametrize(
    "text",
    [
        CSV.replace(",", ";").replace("1.5", "1,5"),
        CSV.replace(",", "\t"),
        CSV.replace(",", ", "),
        "sep=;\n" + CSV.replace(",", ";"),
        "Video,,,\nExported in May, by Ann\n,,,\n" + CSV + ",,,\n",
        CSV.replace("video_path,prompt,start_s", "Video Path,PROMPT,Start (s)"),
        CSV.replace("video_path", "файл"),
        CSV.replace("1.5", "0:00:01.5"),
        CSV.replace("\n2,", "\n\ufeffid,video_path,prompt,start_s\n2,"),
        CSV.removesuffix(",,\n"),
        JSONL.replace("video_path", "videoPath", 1),
        JSONL.replace("1.5", '"1.5"').replace("null", "NaN"),
    ],
)
def test_other_spellings_of_a_manifest_ask_the_same(tmp_path, text):
    assert [(row.path, row.prompt, row.start_s) for row in read(tmp_path, text)] == ASKED


@pytest.mark.parametrize("time", ["1,234.5", "1.234,5", "1\xa0234,5", "1234.5 s", "20:34.5"])
def test_a_time_can_be_written_as_spreadsheets_do(tmp_path, time):
    assert [row.end_s for row in read(tmp_path, f"path;end_s\na.mp4;{time}\n")] == [1234.5]


@pytest.mark.parametrize("header", ["", "path\n"])
def test_a_list_of_files_needs_no_header_and_no_quotes(tmp_path, header):
    rows = read(tmp_path, f"{header}a.mp4\nb, the second.mp4\n")
    assert [row.path for row in rows] == ["a.mp4", "b, the second.mp4"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (JSONL + '\n{"video_path": "c.mp4"\n', "line 4: this is not a JSON object"),
        (JSONL + '{"video_path": "c.m', "line 3: this is not a JSON object"),
        (JSONL + '{"id": 3, "id": 4}\n', "line 3: .* 'id' twice"),
        (JSONL + '"c.mp4"\n', "line 3: this is not a JSON object"),
        pytest.param(f'{{"path": "a.mp4", "x": {"[" * 600}{"]" * 600}}}', "200 levels", id="deep"),
        pytest.param(f"path,note\na.mp4,{'x' * 200_000}", "line 2: .*use JSONL", id="long cell"),
        (CSV + "3,c.mp4,Well, what?,0\n", "line 4: it has 5 cells, and the header has 4"),
        (CSV + '3,c.mp4,"Well,0\n4,d.mp4,,\n', "line 4: unexpected end"),
        (CSV.encode() + "3,é.mp4,,\n".encode("cp1252"), "line 4: this is not UTF-8"),
        ("path,id,id\na.mp4,1,2\n", "two columns are called 'id'"),
        ("1,a.mp4\n2,b.mp4\n", "no header"),
        ("before,after\na.png,b.png\n", "'before', 'after'. Choose with --column"),
        ("1,cam1.dav\n2,b.mp4\n", "no header"),
        ('{"video_path": "a.dav", "thumbnail": "p.png"}', "'video_path', 'thumbnail'. Choose"),
        ('{"video_path": "a.dav", "image": "p.png"}', "'video_path', 'image'. Choose"),
        ("path\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_a_broken_manifest_is_refused_by_line_and_cause(tmp_path, content, complaint):
    with pytest.raises(BatchError, match=complaint):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("text", "paths"),
    [
        ("id,source,prompt,start_s\n7,N/A,One?,1\n8,b.mp4,Two?,3\n", ["N/A", "b.mp4"]),
        (",source,kind\n0,N/A,video\n1,b.mp4,video\n", ["N/A", "b.mp4"]),
        ("名,视频\n甲,cam1.dav\n乙,b.mp4\n", ["cam1.dav", "b.mp4"]),
        ("编号,视频\n1,cam1.dav\n2,b.mp4\n", ["cam1.dav", "b.mp4"]),
        ("a.dav\nb.dav\nc.mp4\n", ["a.dav", "b.dav", "c.mp4"]),
        ("a.dav\nb.dav\n", ["a.dav", "b.dav"]),
        ("{1B2C-3D}.jpg\nb.jpg\n", ["{1B2C-3D}.jpg", "b.jpg"]),
        ("a, b.mp4\nc.mp4\n", ["a, b.mp4", "c.mp4"]),
        ("a, b.dav\nc.mp4\n", ["a, b.dav", "c.mp4"]),
        ("is, here.mp4\nc, d.mp4\n", ["is, here.mp4", "c, d.mp4"]),
    ],
)
def test_no_row_is_taken_for_a_header_or_a_title(tmp_path, caplog, text, paths):
    (tmp_path / "is, here.mp4").touch()
    assert [row.path for row in read(tmp_path, text)] == paths
    assert "skipped as titles" not in caplog.text


def test_titles_are_skipped_and_their_line_numbers_logged(tmp_path, caplog):
    [row] = read(tmp_path, "Video, May, by Ann\n\nDraft\nDatei;prompt\na.mp4;Wer, wo?\n")
    assert (row.path, row.prompt) == ("a.mp4", "Wer, wo?")
    assert "the header is line 4. Lines skipped as titles: 1, 3" in caplog.text


@pytest.mark.parametrize(
    ("second_line", "is_row"), [("b.mp4,Two", True), ("b.dav,Two", True), ("Well, two", False)]
)
def test_rows_between_stray_quotes_are_warned_of(tmp_path, caplog, second_line, is_row):
    read(tmp_path, f'path,prompt\na.mp4,"One\n{second_line}"\n')
    assert ("line 2: a quoted cell runs on" in caplog.text) == is_row


def test_columns_that_nearly_have_a_meaning_are_warned_of(tmp_path, caplog):
    caplog.set_level("INFO", "tandem")
    read(tmp_path, "file,Start Time,end,end_s,question,started_by\na.mp4,1,2,2,Why?,Ann\n")
    used, start, question = caplog.messages
    assert used.endswith("column file")
    assert ("'Start Time'" in start, "start_s" in start) == (True, True)
    assert ("'question'" in question, "--prompt-column" in question) == (True, True)


@pytest.mark.parametrize(("name", "prompt"), [("prompt", "A"), ("Question", "B"), ("", None)])
def test_the_prompts_column_can_be_another_or_none(tmp_path, name, prompt):
    (path := tmp_path / "in.csv").write_text("path,prompt,question\na.mp4,A,B\n")
    assert [row.prompt for row in read_rows(path, None, name)[1]] == [prompt]


def test_a_folder_without_media_is_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(BatchError, match="no images or videos"):
        list(read_rows(tmp_path, None)[1])


def test_what_cannot_be_read_in_a_folder_is_left_out(tmp_path, caplog, monkeypatch):
    def scandir(folder, real=os.scandir):  # Permissions would not stop root.
        if folder == tmp_path / "lost+found":
            raise PermissionError(13, "Permission denied")
        return real(folder)

    (tmp_path / "lost+found").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "z.png").touch()
    monkeypatch.setattr(os, "scandir", scandir)
    assert [row.path for row in read_rows(tmp_path, None)[1]] == ["z.png"]
    assert "lost+found: Permission denied" in caplog.text
    assert "loop: Too many levels" in caplog.text


def test_column_chooses_among_several_and_must_exist(tmp_path):
    text = "before,After\na.png,b.png\n"
    assert [row.path for row in read(tmp_path, text, "after")] == ["b.png"]
    with pytest.raises(BatchError, match="no column 'later', only 'before', 'After'"):
        read(tmp_path, text, "later")


@pytest.mark.parametrize(
    ("cells", "complaint"),
    [
        ("a.mp4;1,234", "Line 2: start_s is '1,234', which could be 1234 or 1.234"),
        ("a.mp4;soon", "Line 2: start_s is 'soon'"),
        ("a.mp4;-1", "Line 2: start_s is '-1'"),
        pytest.param(f"a.mp4;{'9' * 400}:00", "Line 2: start_s is too large", id="huge"),
        (";1", "Line 2: path is empty"),
    ],
)
def test_a_bad_value_fails_its_row_alone(tmp_path, cells, complaint):
    bad, good = read(tmp_path, f"path;start_s\n{cells}\nb.mp4;2\n")
    assert f"Line {bad.line}: {bad.error}".startswith(complaint)
    assert (good.error, good.start_s) == ("", 2)


def test_paths_from_other_systems_find_their_files(tmp_path):
    (tmp_path / "day").mkdir()
    (file := tmp_path / "day" / "caf\u00e9.mp4").touch()
    os.mkfifo(tmp_path / "pipe.mp4")
    *found, pipe = read(tmp_path, "path\n.\\day\\caf\u00e9.mp4\nday/cafe\u0301.mp4 \npipe.mp4\n")
    assert [find(tmp_path, row.path).path.samefile(file) for row in found] == [True, True]
    with pytest.raises(InvalidMedia, match="not a regular file"):
        find(tmp_path, pipe.path)


@pytest.mark.parametrize(("header", "row"), [("path\n", "a.mp4\n"), ("", '{"path": "a.mp4"}\n')])
def test_rows_are_given_before_the_manifest_has_ended(tmp_path, header, row):
    os.mkfifo(pipe := tmp_path / "pipe")
    has_first_row, was_waiting = threading.Event(), []

    def write():
        with pipe.open("w") as file:
            print(header + row * 500, end="", file=file, flush=True)
            was_waiting.append(has_first_row.wait(PATIENCE_S))
            file.write(row)

    threading.Thread(target=write).start()
    _, rows = read_rows(pipe, None)
    next(rows)
    has_first_row.set()
    assert (len(list(rows)), was_waiting) == (500, [True])


def test_a_folder_gives_its_media_in_order_and_says_what_it_left_out(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    for name in ("c.MP4", "b/z.jpg", "a.png", "._a.png", "notes.txt"):
        (tmp_path / name).touch()
    (tmp_path / "b" / "up").symlink_to(tmp_path)
    assert [row.path for row in read_rows(tmp_path, None)[1]] == ["a.png", "b/z.jpg", "c.MP4"]
    assert "1, such as notes.txt" in caplog.text


def test_a_nas_folder_gives_its_recordings_and_not_its_thumbnails(tmp_path):
    taken = ["a.264", "b.H264", "c.dav", "d.HIF", "e.h265", "f.mjpeg"]
    for name in (*taken, "@eaDir/a.264/SYNOPHOTO_THUMB_M.jpg", "day/#recycle/old.mp4"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [row.path for row in read_rows(tmp_path, None)[1]] == taken


@pytest.mark.parametrize("prompt_name", ["prompt", "Question", ""])
def test_a_column_with_nearly_the_right_name_is_warned_of(tmp_path, caplog, prompt_name):
    path = tmp_path / "in.csv"
    path.write_text("path,Start Time,Question,stop,end_s\na.mp4,1,Who?,2,2\n")
    read_rows(path, None, prompt_name)
    assert "'Start Time' is not used. If it has seconds, call it start_s" in caplog.text
    assert ("'Question' is not used. To use it" in caplog.text) == (prompt_name == "prompt")
    assert "'stop'" not in caplog.text


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("id,scan\n1,a.pdf\n", "a.pdf"),
        ("Exported on Monday\nid;scan\n1;a.pdf\nTotal\n", "a.pdf"),
        ("source,figure\na.pdf,a.png\n", "a.png"),
    ],
)
def test_a_column_of_pdfs_is_taken_unless_another_has_pictures(tmp_path, text, path):
    (manifest := tmp_path / "in.csv").write_text(text)
    assert next(read_rows(manifest, None)[1]).path == path


def test_a_column_of_pages_gets_a_warning(tmp_path, caplog):
    (manifest := tmp_path / "in.csv").write_text("path,Pages\na.pdf,2\n")
    read_rows(manifest, None)
    assert "'pages' is not used. --pages" in caplog.text
