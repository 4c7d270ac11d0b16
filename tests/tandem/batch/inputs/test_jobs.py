"""Whole jobs over data sets."""

import gzip
import json
import shutil

import pytest

from tandem.batch import api, dry_run
from tandem.batch.inputs.formats import cursor
from tests.tandem.batch.inputs.data_sets import tar_bytes, write, write_parquet
from tests.tandem.batch.jobs import command, ids, lines, run, write_rows


def as_first_release_saved(output):
    settings = json.loads((path := output.with_suffix(".job.json")).read_text())
    del settings["input_layout"]
    path.write_text(json.dumps(settings))


def write_shard(kind, folder, images):
    if kind == "parquet":
        return write_parquet(folder / "s.parquet", {"id": [*images], "image": [*images.values()]})
    members = {f"{number}.png": data for number, data in images.items()}
    return write(folder / "s.tgz", gzip.compress(tar_bytes(members)))


@pytest.mark.parametrize("kind", ["parquet", "tar"])
def test_a_moved_and_rewritten_shard_is_done_again_only_where_it_changed(
    caption, folder, tmp_path, kind, monkeypatch
):
    images = [(folder / f"{number}.png").read_bytes() for number in range(5)]
    write_shard(kind, tmp_path / "a", {0: images[0], 1: images[1], 2: images[2]})
    assert caption(source=tmp_path / "a", to=tmp_path / "a/out.jsonl").captioned == 3
    before = lines(tmp_path / "a/out.jsonl")
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    write_shard(kind, moved, {3: images[3], 2: images[2], 1: images[4], 0: images[0]})
    read, copy = [], cursor.copy
    monkeypatch.setattr(cursor, "copy", lambda *given: read.append(given[1]) or copy(*given))
    caption(source=moved, to=moved / "out.jsonl")
    assert read == [(0, 0), (2, 0)], "only the pending rows are read, in the shard's order"
    after = lines(moved / "out.jsonl")
    assert sorted(int(line.get("id", line.get("__key__"))) for line in after) == [0, 1, 2, 3]
    assert sum(line in after for line in before) == 2


@pytest.mark.parametrize("is_dry", [False, True])
def test_rows_that_lie_far_apart_need_one_pass_over_their_shard(
    caption, folder, opened, monkeypatch, is_dry
):
    image = (folder / "0.png").read_bytes()
    members = {f"{n // 2}.{'ab'[n % 2]}.png": image + bytes(n) for n in range(600)}
    source = write(folder / "s.tgz", gzip.compress(tar_bytes(members)))
    if is_dry:
        monkeypatch.setattr(dry_run, "_SAMPLED_ROWS", 8)
        monkeypatch.setattr(
            api, "run_job", lambda job, given, **_: dry_run.dry_run(job, given, print)
        )
        assert caption(source=source)
    else:
        assert caption(source=source, shard=(0, 30)).captioned > 4
    assert len(opened) == 1


@pytest.mark.parametrize("is_from_first_release", [False, True])
@pytest.mark.parametrize("added", ["metadata.csv", "s.tar"])
def test_a_folder_that_was_begun_as_plain_files_stays_so(
    caption, folder, output, tmp_path, added, is_from_first_release
):
    source = write(tmp_path / "set/0.png", image := (folder / "0.png").read_bytes()).parent
    caption(source=source)
    if is_from_first_release:
        as_first_release_saved(output)
    write(source / added, tar_bytes({"9.png": image}) if "tar" in added else "file_name\n0.png\n")
    for _ in range(2):
        assert caption(source=source).failed == 0
        assert [line["path"] for line in lines(output)] == ["0.png"]


def test_a_list_that_the_first_release_failed_is_captioned_by_a_retry(caption, output, errors):
    rows = [{"id": 0, "path": "0.png"}, {"id": 1, "path": ["1.png", "2.png"]}]
    caption(rows[:1])
    as_first_release_saved(output)
    caption(rows)
    assert "--retry-failed" in lines(errors)[0]["error"]["message"]
    caption(rows, retry_failed=True)
    caption(rows)
    assert (ids(output), lines(errors)) == ([0, 1], [])


def test_a_job_of_images_resumes_when_videos_come_first(caption, output):
    caption([image := {"id": 0, "image": "0.png"}])
    caption([{"id": 1, "video": "clip.mp4"}, image])
    assert ids(output) == [0, 1]


def test_the_command_takes_one_video_several_files_or_standard_input(folder, address):
    def captioned(*inputs, name, text=None, **flags):
        arguments = command(*inputs, output=name, server=address, **flags)
        result = run(arguments, cwd=folder, input=text)
        assert result.returncode == 0, result.stderr
        return sorted(line["path"] for line in lines(folder / name))

    assert captioned("clip.mp4", name="a.jsonl", window=3) == ["clip.mp4"] * 2
    manifests = [write_rows(folder / f"{n},in.jsonl", [{"path": f"{n}.png"}]) for n in range(2)]
    assert captioned(*manifests, name="b.jsonl") == ["0.png", "1.png"]
    assert captioned("-", name="c.jsonl", text="2.png\n") == ["2.png"]
