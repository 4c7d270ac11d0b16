"""JSON arrays, compression, standard input, rows with several files, and wrong inputs."""

import bz2
import gzip
import io
import json
import lzma
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from tandem.batch import BatchError, exact_json
from tandem.batch.inputs.formats import json_array
from tandem.batch.inputs.rows import Begun, read_input, read_rows
from tests.tandem.batch.inputs.data_sets import contents, png, rows_of, tar_bytes, write

ROWS = [{"id": number, "path": f'猫 "{number}".png', "ok": True} for number in range(300)]
JSONL = "".join(f"{json.dumps(row)}\n" for row in ROWS)
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def identities(source):
    return [row.identity for row in rows_of(source)]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("chunk", [7, 1 << 18])
def test_an_array_has_the_rows_of_its_jsonl(tmp_path, monkeypatch, indent, encoding, chunk):
    monkeypatch.setattr(json_array, "CHUNK_BYTES", chunk)
    text = json.dumps(ROWS, indent=indent, ensure_ascii=indent is None)
    array = write(tmp_path / "in.json", text.encode(encoding))
    assert identities(array) == identities(write(tmp_path / "in.jsonl", JSONL))


def test_an_array_keeps_its_numbers_and_may_hold_paths(tmp_path):
    item = '{"path": "a.png", "x": [1.10, 1e400, -0, 12345678901234567890123, NaN]}'
    first, second = rows_of(write(tmp_path / "in.json", f'[{item},\n"b.png"]'))
    assert exact_json.as_line(first.columns).decode() == f"{item}\n"
    assert (second.path, second.line) == ("b.png", 2)


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_a_compressed_manifest_is_read_whole_or_refused(tmp_path, kind):
    halves = JSONL[:5000].encode(), JSONL[5000:].encode()
    packed = b"".join(map(COMPRESSORS[kind], halves))  # As parallel compressors write it.
    assert identities(write(tmp_path / "in", packed)) == identities(write(tmp_path / "a", JSONL))
    with pytest.raises(BatchError, match="is cut off"):
        rows_of(write(tmp_path / "in", packed[:-9]))


def test_damage_in_a_compressed_manifest_is_not_blamed_on_a_row(tmp_path):
    damaged = gzip.compress(JSONL.encode(), 0).replace(b'"id": 7,', b'"id"; 7,')
    with pytest.raises(BatchError, match="cannot be decompressed: CRC"):
        rows_of(write(tmp_path / "in.jsonl.gz", damaged))


@pytest.mark.parametrize(
    ("content", "files"),
    [
        (b"a.png\n", ["a.png"]),
        (gzip.compress(b'[{"path": "a.png"}]'), ["a.png"]),
        (tar_bytes({"1.png": png(1)}), [png(1)]),
        (pd.DataFrame({"image": [png(1)]}).to_parquet(), [png(1)]),
    ],
    ids=["list", "gz", "tar", "parquet"],
)
def test_standard_input_takes_every_format(monkeypatch, content, files):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))
    assert contents(rows_of(Path("-"))) == [files]


@pytest.mark.parametrize(
    "text", ["path,x\na.png,\0\n", "GIF89a.gif\n", "id, ftype,path\n1,x,a.png"]
)
def test_text_is_not_taken_for_a_binary_file(tmp_path, text):
    assert [row.error for row in rows_of(write(tmp_path / "in", text))] == [""]


def workbook():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("[Content_Types].xml", "")
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("in.json", '[{"path": "a.png"},\n{"path": "b.p', "line 2: .* cut off"),
        ("in.json", '[{"path": "a.png"}', "cut off"),
        ("in.json", '[{"path": "a.png"}\n{"path": "b.png"}]', "line 2: .* comma"),
        ("in.json", '[{"path": "a.png"},\n\n{path: "b.png"}]', "line 3: .* double quotes"),
        ("in.json", '[{"path": "a.png"}] x', "after the end"),
        ("in.json", "[1, 2]", "must be an object"),
        ("in.json", "[]", "no rows"),
        ("in.json", '```json\n["a.png"]\n```', "code fence"),
        ("in.json", '["é.png"]'.encode("cp1252"), "not UTF-8"),
        ("in.json", '{"data": [{"file": "a.png", "id": 1}]}', "jq .data"),
        ("in.json", json.dumps({"data": ROWS[:2]}, indent=1), "several lines.* jq .data"),
        ("in.json", pd.DataFrame(ROWS[:2]).to_json(), "orient='records'"),
        ("in.xlsx", workbook(), "spreadsheet"),
        ("in.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("in.tar", "<!DOCTYPE html><html>Sign in", "HTML"),
        ("in.bin", bytes(range(256)), "not text, Parquet"),
        ("in.png.gz", gzip.compress(png(1)), "image or a video in a compressed file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_a_wrong_input_is_refused_by_its_cause(tmp_path, name, content, complaint):
    with pytest.raises(BatchError, match=complaint):
        rows_of(write(tmp_path / name, content))


LISTS = [["a.png", "it's, b.png", "day\\c.png", *(f"{n}.jpg" for n in range(20))], ["d.png"]]


@pytest.mark.parametrize("with_id", [False, True])
@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize("form", [list, json.dumps, lambda paths: pd.Series(paths).to_numpy()])
def test_a_csv_cell_may_hold_a_list(tmp_path, form, separator, with_id):
    table = pd.DataFrame({"images": [form(paths) for paths in LISTS]})
    table.to_csv(tmp_path / "in.csv", index=with_id, sep=separator)
    assert contents(rows_of(tmp_path / "in.csv")) == LISTS


@pytest.mark.parametrize(
    ("rows", "column", "files"),
    [
        ([{"videos": ["a.mp4"]}], None, [["a.mp4"]]),
        ([{"videos": ["v.mp4"], "images": ["a.png"]}], None, [["a.png", "v.mp4"]]),
        ([{"image": "a.png"}, {"video": "v.mp4"}], None, [["a.png"], ["v.mp4"]]),
        ([{"image": "a.png"}] * 150 + [{"video": "v.mp4"}], None, [["a.png"]] * 150 + [["v.mp4"]]),
        (
            [{"image_path": "a.png", "video_path": None}, {"video_path": "v.ts"}],
            None,
            [["a.png"], ["v.ts"]],
        ),
        ([{"before": "a.png", "after": "b.png"}], "after,before", [["b.png", "a.png"]]),
        ([{"image": {"bytes": None, "path": "a.png"}}], None, [["a.png"]]),
        ([{"URL": "https://h/1", "TEXT": "A cat"}], None, [["https://h/1"]]),
        ([{"page": "https://h/1", "src": "https://h/a.jpg?w=2"}], None, [["https://h/a.jpg?w=2"]]),
        ([{"path": "[1] a.png"}], None, [["[1] a.png"]]),
    ],
)
def test_a_row_may_name_its_files_in_several_ways(tmp_path, rows, column, files):
    assert contents(rows_of(write(tmp_path / "in.json", json.dumps(rows)), column)) == files


def test_a_list_beside_one_path_is_not_sent_and_gets_a_warning(tmp_path, caplog):
    source = write(tmp_path / "in.jsonl", '{"image": "a.png", "videos": ["v.mp4"]}')
    column, rows = read_rows(source, None)
    assert (column, contents(rows)) == ("image", [["a.png"]])
    assert "--column image,videos" in caplog.text


def test_an_empty_or_invalid_list_fails_its_row_alone(tmp_path):
    rows = [{"images": []}, {"images": [True]}, {"images": ["a.png"]}]
    empty, invalid, good = rows_of(write(tmp_path / "in.json", json.dumps(rows)))
    assert (empty.error, good.error) == ("images is empty", "")
    assert invalid.error.startswith("images must be a path")


def test_a_begun_job_may_have_one_row_with_a_list_of_objects(tmp_path):
    source = write(tmp_path / "in.jsonl", '{"file": "clip", "parts": [{"at": 1}]}\n')
    [row] = read_input(source, None, "prompt", begun=Begun("file", None)).rows
    assert row.files == ("clip",)
