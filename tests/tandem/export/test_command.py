import shutil
import sys

import pandas as pd
import pytest

from tandem import BatchError
from tandem.export.api import export
from tandem.export.formats import csv
from tests.released.stored_model import STORED_JOB
from tests.support.tiers.cluster import TANDEM
from tests.tandem.batch.jobs import run
from tests.tandem.export.stored import ERROR, line, write_job


@pytest.fixture
def results(tmp_path):
    return write_job(tmp_path / "job.jsonl", [line("b"), line("a", error=ERROR)], "abc")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_command_says_what_failed_and_what_is_not_done(results, tmp_path):
    out = tmp_path / "new" / "all.PARQUET"
    done = run([*TANDEM, "export", results, out])
    assert done.returncode == 0, done.stderr
    assert done.stderr.endswith(
        ": 2. Of these, failed: 1 (see the column `error`). Rows that are not done: 1.\n"
    )
    assert pd.read_parquet(out)["path"].tolist() == ["a.mp4", "b.mp4"]


@pytest.mark.parametrize(
    "name", ["job.jsonl", "job.errors.jsonl", "job.replaced.jsonl", "link.csv", "other.jsonl"]
)
def test_no_jobs_own_file_is_overwritten(results, tmp_path, name):
    write_job(tmp_path / "other.jsonl", [line("d")])
    (tmp_path / "link.csv").symlink_to("job.order.tsv")
    before = contents(tmp_path)
    with pytest.raises(BatchError, match="one of a job's own files"):
        export([results], tmp_path / name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("job.jsonl", "a.xlsx", r"must end in one of \.parquet, \.csv, \.jsonl"),
        ("job.jsonl", "job.jsonl/a.csv", "Cannot write"),
        ("missing.jsonl", "a.csv", "does not exist"),
        ("job.order.tsv", "a.csv", r"is not a \.jsonl file"),
        ("job.errors.jsonl", "a.csv", r"is not a job's results\. Give .*job\.jsonl"),
    ],
)
def test_a_wrong_name_is_explained(results, tmp_path, source, out, message):
    with pytest.raises(BatchError, match=message):
        export([tmp_path / source], tmp_path / out)


def test_an_earlier_export_is_replaced_but_the_jobs_input_is_not(tmp_path):
    folder = shutil.copytree(STORED_JOB / "job", tmp_path / "job")
    for name in ("all.jsonl", "all.csv", "all.parquet"):
        (folder / name).write_text("old")
        assert [export([folder / "out.jsonl"], folder / name).lines for _ in range(2)] == [27, 27]
    with pytest.raises(BatchError, match="has this job's input"):
        export([folder / "out.jsonl"], folder / "in.jsonl")


def test_an_export_that_fails_leaves_the_earlier_file(results, tmp_path, monkeypatch):
    def write(lines, file, options):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    export([results], tmp_path / "all.csv")
    before = contents(tmp_path)
    monkeypatch.setattr(csv, "write", write)
    with pytest.raises(BatchError, match=r"Cannot write .*all\.csv: No space left"):
        export([results], tmp_path / "all.csv")
    assert contents(tmp_path) == before


def test_only_parquet_needs_its_extra(results, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert export([results], tmp_path / "all.csv").lines == 2
    with pytest.raises(BatchError, match=r"pip install .*pyarrow>="):
        export([results], tmp_path / "all.parquet")


@pytest.mark.parametrize(
    ("out", "flag"), [("a.csv", {"source": "a"}), ("a.srt", {"thumbnails": 0})]
)
def test_a_flag_of_another_format_is_refused(results, tmp_path, out, flag):
    with pytest.raises(BatchError, match=f"--{next(iter(flag))} is only for"):
        export([results], tmp_path / out, **flag)
