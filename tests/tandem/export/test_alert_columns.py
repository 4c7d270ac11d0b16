import pandas as pd
import pyarrow.parquet as pq
import pytest

from tandem.export.api import export
from tests.tandem.export.stored import ERROR, export_rows, watched, write_job

READERS = {
    ".parquet": pd.read_parquet,
    ".csv": pd.read_csv,
    ".jsonl": lambda path: pd.read_json(path, lines=True, precise_float=True),
}


@pytest.mark.parametrize("suffix", READERS)
def test_a_cameras_lines_have_a_column_for_each_alert(tmp_path, suffix):
    alerts = {"person": 0.75, "fire": None}
    lines = [
        watched("rtsp://b", 0, skipped="offline", reason="No answer."),
        watched("rtsp://a", 2, error=ERROR),
        watched("rtsp://a", 1, skipped="still", alerts=alerts),
        watched("rtsp://a", 0, caption="A person.", alerts=alerts),
    ]
    settings = {"column": None, "window": 10, "prompt": "?", "alert": dict.fromkeys(alerts, "?")}
    results = write_job(tmp_path / "day.jsonl", lines, **settings)
    report = export([results], out := tmp_path / f"all{suffix}")
    assert (report.lines, report.failed, report.unfinished_rows) == (4, 1, 0)
    frame = READERS[suffix](out)
    assert frame["start_s"].tolist() == [0, 10, 20, 0]
    assert frame["skipped"].fillna("").tolist() == ["", "still", "", "offline"]
    assert frame["alerts_person"].fillna(-1).tolist() == [0.75, 0.75, -1, -1]
    assert frame["alerts_fire"].isna().all()
    assert frame["alerts_fire"].dtype == float


def test_a_job_with_only_alerts_gets_no_caption_column(tmp_path):
    stored = watched("cam", 0, alerts={"fire": None})
    results = write_job(tmp_path / "day.jsonl", [stored], column=None, alert={"fire": "?"})
    export([results], tmp_path / "all.parquet")
    names = pq.read_schema(tmp_path / "all.parquet").names
    assert names[3:6] == ["alerts", "alerts_fire", "error"]
    assert "caption" not in names


def test_a_rows_own_column_is_not_taken_for_an_alert(tmp_path):
    rows = [{"alerts_fire": "mine", "alerts": {"fire": 0.25}}]
    frame = pd.read_csv(export_rows(tmp_path, rows, ".csv", prompt="?", alert={"fire": "?"}))
    assert (frame["alerts_fire"][0], frame["alerts_alerts_fire"][0]) == ("mine", 0.25)
    assert "alerts_fire" not in pd.read_csv(
        export_rows(tmp_path, [{"alerts": {"fire": 1}}], ".csv")
    )
