import json

import pandas as pd

from tandem import Client, run_batch
from tandem.export.api import export
from tests.support.messages import clip, scene
from tests.tandem.batch.jobs import write_rows

SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}


def test_shards_with_two_questions_give_each_row_once_in_order(server, tmp_path):
    names = [f"{number}.png" for number in range(6)]
    for number, name in enumerate(names):
        scene(number, (48, 32)).save(tmp_path / name)
    (tmp_path / "clip.mp4").write_bytes(clip(frames=50))
    paths = [*names[3:], "missing.png", "clip.mp4", *names[:3]]
    # With --ask alone, `caption` is an ordinary column.
    rows = [{"id": number, "path": path, "caption": "old"} for number, path in enumerate(paths)]
    schema = SCHEMA | {"additionalProperties": False}
    settings = {
        "ask": {"people": "How many people?", "cars": "How many cars?"},
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
        "window": 3,
        "detail": "low",
        "num_frames": 2,
    }
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.{shard}.jsonl"
    with Client(server.tiers[0].address) as client:
        for index in range(2):
            run_batch(client, source, output, shard=(index, 2), **settings)

    report = export(list(tmp_path.glob("out.*.jsonl")), tmp_path / "all.parquet")
    frame = pd.read_parquet(tmp_path / "all.parquet")
    assert (report.lines, report.failed, report.unfinished_rows) == (9, 1, 0)
    assert frame["id"].tolist() == [0, 1, 2, 3, 4, 4, 5, 6, 7]
    assert frame["start_s"].dropna().tolist() == [0, 3]
    assert frame[frame["error"].notna()]["path"].tolist() == ["missing.png"]
    assert [name for name in frame if "caption" in name] == ["caption"]
    for name in settings["ask"]:
        answers = frame[name].dropna()
        assert frame[f"{name}_n"].dropna().tolist() == [json.loads(text)["n"] for text in answers]
        assert len(answers) == 8
