import json

import pandas as pd
import pytest

from tandem import BatchError, Client, run_batch
from tandem.export.api import export
from tests.support.media.drawing import encoded, numbered
from tests.support.messages import clip, scene
from tests.tandem.batch.inputs.data_sets import tar_bytes, write_parquet
from tests.tandem.batch.jobs import SHORT_CAPTIONS, write_rows
from tests.tandem.export.stored import thumbnails_in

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


def caption(server, source, output):
    with Client(server.tiers[0].address) as client:
        assert run_batch(client, source, output, **SHORT_CAPTIONS).failed == 0
    return output


@pytest.mark.parametrize("kind", ["paths", "bytes", "later shard"])
def test_a_parquet_input_is_not_overwritten(server, tmp_path, kind):
    images = [encoded(numbered(number), "PNG") for number in range(2)]
    (tmp_path / "0.png").write_bytes(images[0])
    columns = {"path": ["0.png"]} if kind == "paths" else {"image": images[:1]}
    source = target = write_parquet(tmp_path / "data" / "0.parquet", {"id": [1]} | columns)
    if kind == "paths":
        source = target = source.rename(tmp_path / "in.parquet")
    elif kind == "later shard":
        target = write_parquet(tmp_path / "data" / "1.parquet", {"id": [2], "image": images[1:]})
        source = target.parent
    results, before = caption(server, source, tmp_path / "out.jsonl"), target.read_bytes()
    with pytest.raises(BatchError, match="has this job's input"):
        export([results], target)
    assert target.read_bytes() == before
    assert len({export([results], tmp_path / "all.parquet") for _ in range(2)}) == 1


@pytest.mark.parametrize("kind", ["parquet", "tar"])
def test_files_inside_the_input_get_thumbnails_after_a_move(server, tmp_path, kind):
    images = [encoded(numbered(number), "PNG") for number in (5, 9, 5)]
    (folder := tmp_path / "old").mkdir()
    if kind == "parquet":
        source = write_parquet(folder / "s.parquet", {"id": [1, 2, 3], "image": images})
    else:
        (folder / "s.tar").write_bytes(tar_bytes({f"{n}.png": i for n, i in enumerate(images)}))
        source = folder / "*.tar"
    caption(server, source, folder / "results" / "out.jsonl")
    export([folder.rename(tmp_path / "new") / "results" / "out.jsonl"], tmp_path / "all.html")
    assert thumbnails_in(tmp_path / "all.html") == {"0-0": 5, "1-0": 9, "2-0": 5}


@pytest.mark.parametrize(
    ("name", "source", "settings"),
    [
        ("in.csv", "in.csv", {"prompt_template": "Is it {title}?"}),
        ("train/metadata.csv", ".", {"prompt": "What is it?"}),
    ],
)
def test_an_input_is_not_replaced_if_its_rows_alone_have_other_keys(
    client, tmp_path, name, source, settings
):
    (manifest := tmp_path / "set" / name).parent.mkdir(parents=True)
    manifest.write_text("file_name,title\n0.png,red\n")
    scene(0, (48, 32)).save(manifest.with_name("0.png"))
    output = tmp_path / "out.jsonl"
    run_batch(client, tmp_path / "set" / source, output, max_tokens=1, detail="low", **settings)
    with pytest.raises(BatchError, match="has this job's input"):
        export([output], manifest)
