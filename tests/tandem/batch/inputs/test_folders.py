"""How a folder or a pattern is read."""

import pytest

from tandem.batch import BatchError
from tandem.batch.inputs import folder
from tests.tandem.batch.inputs.data_sets import (
    contents,
    png,
    rows_of,
    tar_bytes,
    write,
    write_parquet,
)


def test_each_split_has_its_own_metadata(tmp_path, caplog):
    for name in ("a/1.png", "b/1.png", "b/unlisted.png", "c/x/1.png"):
        write(tmp_path / name, png(1))
    write(tmp_path / "a/metadata.jsonl", '{"file_name": "1.png", "text": "A"}')
    write(tmp_path / "b/metadata.csv", "file_name,text\n1.png,B\n")
    write_parquet(tmp_path / "c/metadata.parquet", {"file_name": ["x/1.png"], "text": ["C"]})
    rows = rows_of(tmp_path)
    assert contents(rows) == [["a/1.png"], ["b/1.png"], ["c/x/1.png"]]
    assert rows[1].columns == {"file_name": "b/1.png", "text": "B"}
    assert "1, such as b/unlisted.png" in caplog.text
    assert contents(rows_of(tmp_path / "*/metadata.*")) == contents(rows)


def test_metadata_may_name_several_files_in_a_row(tmp_path):
    row = '{"input_file_name": "a.png", "output_file_names": ["b.png", "c.png"]}'
    write(tmp_path / "train/metadata.jsonl", row)
    assert contents(rows_of(tmp_path)) == [["train/a.png", "train/b.png", "train/c.png"]]
    assert contents(rows_of(tmp_path, "input_file_name")) == [["train/a.png"]]


@pytest.mark.parametrize(
    ("names", "paths", "warning"),
    [
        (["1.png", "2.png", "backup.tar"], ["1.png", "2.png"], "such as backup.tar"),
        (["banner.png", "0.tar", "0.parquet"], ["0.tar/9.png"], "such as banner.png"),
        (["1.png", "metadata.csv"], ["1.png"], "has no column file_name"),
    ],
)
def test_what_a_mixed_folder_leaves_out_is_warned_of(tmp_path, caplog, names, paths, warning):
    for name in names:
        write(tmp_path / name, tar_bytes({"9.png": png(9)}) if "tar" in name else "a,b\n1,2\n")
    assert [row.path for row in rows_of(tmp_path)] == paths
    assert warning in caplog.text


def test_one_file_and_a_pattern_give_the_rows_that_their_folder_gives(tmp_path):
    for name in ("a.dav", "b/c.png"):
        write(tmp_path / name, "")
    found = rows_of(tmp_path / "a.dav") + rows_of(tmp_path / "**/*.png")
    assert [row.identity for row in found] == [row.identity for row in rows_of(tmp_path)]


def test_a_pattern_of_manifests_leaves_out_what_jobs_wrote(tmp_path):
    for name in ("a.jsonl", "b.jsonl", "out.jsonl", "out.errors.jsonl", "out.job.json"):
        write(tmp_path / name, f'{{"path": "{name}.png"}}')
    assert [row.path for row in rows_of(tmp_path / "*.jsonl")] == ["a.jsonl.png", "b.jsonl.png"]
    with pytest.raises(BatchError, match=r"manifest such as a\.jsonl"):
        rows_of(tmp_path)


def test_a_large_folder_is_sorted_as_a_small_one(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_NAMES_IN_A_RUN", 2)
    names = ["a/z.png", "a b.png", "a.png", "b\udce9.png", "c.png"]
    for name in names[::-1]:
        write(tmp_path / name, "")
    assert [row.path for row in rows_of(tmp_path)] == names
