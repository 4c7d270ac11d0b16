import datetime
import pickle
import random
import sys
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest

from tandem.batch import BatchError, BatchStopped, exact_json
from tests.tandem.batch.inputs.data_sets import (
    as_json,
    contents,
    png,
    rows_of,
    write,
    write_parquet,
)


@pytest.mark.parametrize(
    ("array", "written"),
    [
        (
            pa.array([1_700_000_000_123_456_789], pa.timestamp("ns")),
            '"2023-11-14T22:13:20.123456789"',
        ),
        (pa.array([0], pa.timestamp("ms", "Asia/Tokyo")), '"1970-01-01T00:00:00Z"'),
        (pa.array([3_000_000], pa.date32()), '"10183-09-21"'),
        (pa.array([datetime.time(1, 2, 3, 500_000)]), '"01:02:03.5"'),
        (pa.array([-1], pa.duration("ns")), "-0.000000001"),
        (
            pa.array([Decimal("12345678901234567890123456789.10")]),
            "12345678901234567890123456789.10",
        ),
        (pa.array([2**64 - 1], pa.uint64()), "18446744073709551615"),
        (pa.array([[float("nan"), None, float("-inf"), 0.1]]), "[NaN, null, -Infinity, 0.1]"),
        (pa.array([b"\xff\x00"]), '"/wA="'),
        (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), f'"{uuid.UUID(int=1)}"'),
        (pa.array(["a"]).dictionary_encode(), '"a"'),
        (pa.array([[{"on": datetime.date(2024, 2, 29)}, None]]), '[{"on": "2024-02-29"}, null]'),
        (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), '{"a": 1}'),
        (pa.array([[("a", 1), ("a", 2)]], pa.map_(pa.string(), pa.int8())), '[["a", 1], ["a", 2]]'),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_a_value_reaches_the_line_without_loss(tmp_path, array, written):
    values = pa.concat_arrays([pa.nulls(1, array.type), array])
    null, row = rows_of(write_parquet(tmp_path / "a.parquet", {"path": ["a.png"] * 2, "x": values}))
    assert null.columns["x"] is None
    assert exact_json.as_line(row.columns).decode() == f'{{"path": "a.png", "x": {written}}}\n'


@pytest.mark.parametrize(
    ("cells", "files"),
    [
        ([b"damaged", png(1), None], [[b"damaged"], [png(1)], []]),
        ([[png(1), png(2), png(1)]], [[png(1), png(2), png(1)]]),
        (
            [{"bytes": png(1), "path": None}, {"bytes": None, "path": "b.png"}],
            [[png(1)], ["b.png"]],
        ),
        ([[{"bytes": png(n), "path": "a.png"} for n in (1, 2)]], [[png(1), png(2)]]),
    ],
)
def test_a_cell_may_hold_the_bytes(tmp_path, cells, files):
    columns = {"photo": cells, "file_name": ["other.jpg"] * len(cells)}
    rows = pickle.loads(pickle.dumps(rows_of(write_parquet(tmp_path / "a.parquet", columns))))
    assert contents(rows) == files


def test_no_line_has_the_bytes_of_a_file_even_if_it_is_not_sent(tmp_path):
    columns = {"mask": [png(2, 9000)], "image": [{"bytes": png(1, 9000), "path": "a.png"}]}
    [row] = rows_of(write_parquet(tmp_path / "a.parquet", columns))
    assert contents([row]) == [[png(1, 9000)]]
    assert len(pickle.dumps(row)) < 2000
    assert as_json(row)["image"]["path"] == "a.png"
    assert as_json(row)["mask"].keys() == {"sha256", "size"}


def test_rows_keep_their_keys_in_other_shards_and_folders(tmp_path):
    write_parquet(tmp_path / "old/a.parquet", {"image": [png(1), png(2), png(3)]})
    write_parquet(tmp_path / "new/b.parquet", {"image": [png(3), png(1)]})
    write_parquet(tmp_path / "new/c.parquet", {"image": [png(2)]})
    old, new = (
        {(row.identity, row.files[0].stat) for row in rows_of(tmp_path / name)}
        for name in ("old", "new")
    )
    assert (len(old), new) == (3, old)


def test_files_can_be_read_in_any_order(tmp_path):
    for shard in range(2):
        images = [png(shard * 100 + number) for number in range(100)]
        write_parquet(tmp_path / f"{shard}.parquet", {"image": images}, row_group_size=7)
    rows = rows_of(tmp_path / "*.parquet")
    order = random.Random(0).sample(range(200), 60)
    assert contents(rows[index] for index in order) == [[png(index)] for index in order]


def test_a_file_that_is_rewritten_during_the_job_stops_it(tmp_path):
    [row] = rows_of(write_parquet(tmp_path / "a.parquet", {"image": [png(1)]}))
    write_parquet(tmp_path / "a.parquet", {"image": [png(2)]})
    with pytest.raises(BatchStopped, match="has changed"):
        row.files[0].read()


def test_a_folder_from_spark_gives_its_partitions_as_columns(tmp_path):
    for folder in ("day=a%2Fb", "_temporary"):
        write_parquet(tmp_path / folder / "part-0.snappy.parquet", {"path": ["a.png"]})
    assert [row.columns for row in rows_of(tmp_path)] == [{"path": "a.png", "day": "a/b"}]


def test_a_file_that_is_cut_off_is_refused_as_such(tmp_path):
    whole = write_parquet(tmp_path / "a.parquet", {"path": ["a.png"]}).read_bytes()
    for size in (0, len(whole) - 9):
        with pytest.raises(BatchError, match="as Parquet: it is cut off"):
            rows_of(write(tmp_path / "a.parquet", whole[:size]))


def test_without_pyarrow_the_error_says_how_to_install_it(tmp_path, monkeypatch):
    source = write_parquet(tmp_path / "a.parquet", {"path": ["a.png"]})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(BatchError, match=r"pip install .*pyarrow>="):
        rows_of(source)
