import gzip
import lzma
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tandem.batch import BatchError, BatchStopped
from tandem.batch.inputs import patterns
from tandem.batch.inputs.formats import cursor
from tests.tandem.batch.inputs.data_sets import as_json, contents, png, rows_of, tar_bytes, write

PACKINGS = pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["tar", "tar.gz"])


def shard(numbers, size=40):
    return tar_bytes({f"{number}.png": png(number, size) for number in numbers})


@PACKINGS
def test_side_files_become_columns_wherever_they_are_in_the_tar(tmp_path, pack, caplog):
    members = {
        "./d/2.txt": "猫".encode("utf-16"),
        "./d/1.png": png(1),
        "./d/._1.png": b"macOS",
        "./d/2.jpg": png(2, 9000),
        "./d/1.json": b'{"width": 3}',
        "./d/1.cls": b"7\n",
        "./d/1.npy": b"\x93NUMPY\0",
        "README.md": b"Cats",
    }
    first, second = rows = rows_of(write(tmp_path / "s", pack(tar_bytes(members))))
    assert contents(rows) == [[png(1)], [png(2, 9000)]]
    sides = {"cls": 7, "json": {"width": 3}, "npy": "s/d/1.npy"}
    assert as_json(first) == {"path": "s/d/1.png", "__key__": "d/1", **sides}
    assert second.columns["txt"] == "猫"
    assert "1, such as README.md" in caplog.text


def test_a_sample_may_have_several_files_and_column_picks_one(tmp_path):
    source = write(tmp_path / "s.tar", tar_bytes({"1.mask.png": png(2), "1.jpg": png(1)}))
    assert contents(rows_of(source)) == [[png(1), png(2)]]
    assert contents(rows_of(source, "mask.png")) == [[png(2)]]
    with pytest.raises(BatchError, match="no member that ends in mp4"):
        rows_of(source, "mp4")


def test_a_key_that_is_used_again_and_a_joined_tar_lose_no_row(tmp_path):
    source = write(tmp_path / "s.tar", shard([1]) + tar_bytes({"1.png": png(2)}))
    assert contents(rows_of(source)) == [[png(1)], [png(2)]]


def test_a_bad_side_file_fails_its_row_alone(tmp_path):
    members = {"1.png": png(1), "1.json": b"{", "2.png": png(2)}
    bad, good = rows_of(write(tmp_path / "s.tar", tar_bytes(members)))
    assert ("s.tar/1.json is not JSON" in bad.error, good.error) == (True, "")


@PACKINGS
@pytest.mark.parametrize("size", [300, 530, 1024, 1100, 2048])
def test_a_tar_that_is_cut_off_is_refused(tmp_path, pack, size):
    with pytest.raises(BatchError, match="cut off"):
        rows_of(write(tmp_path / "s.tar", pack(shard([1, 2, 3])[:size])))


def test_a_damaged_header_does_not_end_the_tar_early(tmp_path):
    with pytest.raises(BatchError, match=r"damaged after the header of 1\.png"):
        rows_of(write(tmp_path / "s.tar", shard([1, 2, 3]).replace(b"2.png", b"x.png")))


def test_every_way_to_name_the_shards_gives_the_same_keys(tmp_path):
    folder = tmp_path / "[2024] set"
    names = [str(write(folder / f"s-00{n}.tar.xz", lzma.compress(shard([n])))) for n in range(3)]
    moved = shutil.copytree(folder, tmp_path / "moved")
    sources = folder / "s-{000..002}.tar.xz", folder / "s-*", folder / patterns.join(names[::-1])
    expected = sorted(row.identity for row in rows_of(folder))
    assert len(set(expected)) == 3
    for source in (*sources, moved):
        assert sorted(row.identity for row in rows_of(source)) == expected
    assert {patterns.folder_of(source) for source in sources} == {folder}
    with pytest.raises(BatchError, match=r"s-003\.tar\.xz does not exist"):
        rows_of(folder / "s-{000..003}.tar.xz")
    with pytest.raises(BatchError, match="No file matches"):
        rows_of(folder / "*.tgz")


def test_a_rows_members_may_be_far_apart_in_a_compressed_tar(tmp_path, opened):
    """`tar c` takes a folder's files in no useful order."""
    members = [(f"{number // 2}.{'ab'[number % 2]}.png", png(number)) for number in range(400)]
    random.Random(0).shuffle(members)
    rows = rows_of(write(tmp_path / "s.tgz", gzip.compress(tar_bytes(members))))
    keys = [int(row.columns["__key__"]) for row in rows]
    assert contents(rows) == [[png(2 * key), png(2 * key + 1)] for key in keys]
    assert len(keys) == 200 and len(opened) == 2


def test_rows_a_little_out_of_order_need_one_pass(tmp_path, opened):
    rows = rows_of(write(tmp_path / "s.tgz", gzip.compress(shard(range(300)))))
    order = [start + step for start in range(0, 300, 10) for step in reversed(range(10))]
    assert contents(rows[index] for index in order) == [[png(index)] for index in order]
    assert len(opened) == 1


def test_two_jobs_in_one_process_each_keep_their_place(tmp_path, opened, monkeypatch):
    closed, close = [], cursor._Spool.close
    monkeypatch.setattr(cursor._Spool, "close", lambda spool: closed.append(close(spool)))
    monkeypatch.setattr(cursor, "_SPOOL_BYTES", 10**6)
    shards = [gzip.compress(shard(range(start, start + 20))) for start in (0, 20)]
    jobs = [rows_of(write(tmp_path / f"{n}.tgz", data)) for n, data in enumerate(shards)]
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for rows in zip(*jobs, strict=True):
            for reader, row in zip((first, second), rows, strict=True):
                assert reader.submit(row.files[0].read).result() == png(row.columns["__key__"])
    assert len(opened) == len(closed) == 2


@PACKINGS
def test_only_a_replaced_member_gets_another_tag(tmp_path, pack):
    old = rows_of(write(tmp_path / "s.tar", pack(shard([1, 2]))))
    new = rows_of(write(tmp_path / "s.tar", pack(tar_bytes({"1.png": png(1), "2.png": png(3)}))))
    assert [a.files[0].stat == b.files[0].stat for a, b in zip(old, new, strict=True)] == [
        True,
        False,
    ]
    with pytest.raises(BatchStopped, match="has changed"):
        old[1].files[0].read()
