"""Every kind of input, from an object store and from a web server."""

import gzip

import pytest

from tests.support.servers.stores import BUCKET, WebServer
from tests.tandem.batch.inputs.data_sets import tar_bytes, write_parquet
from tests.tandem.batch.jobs import lines


@pytest.fixture
def data_set(folder, tmp_path):
    images = [(folder / f"{number}.png").read_bytes() for number in range(2)]
    return {
        "tars/s-0.tar": tar_bytes({"0.png": images[0]}),
        "tars/s-1.tar": gzip.compress(tar_bytes({"1.png": images[1]})),
        "table/a.parquet": write_parquet(tmp_path / "a.parquet", {"image": images}).read_bytes(),
        "set/train/metadata.csv": b"file_name,text\n0.png,A\n1.png,B\n",
        "set/train/0.png": images[0],
        "set/train/1.png": images[1],
    }


def test_a_job_reads_each_layout_from_s3(caption, folder, s3, data_set):
    s3.put(data_set)
    sources = "tars", "tars/s-{0..1}.tar", "table/*.parquet", "set/", "set/train/metadata.csv"
    for number, source in enumerate(sources):
        caption(source=f"s3://{BUCKET}/{source}", to=(output := folder / f"{number}.jsonl"))
        assert len(lines(output)) == 2, source


def test_a_job_reads_shards_from_a_web_server(caption, folder, data_set):
    with WebServer(data_set) as web:
        for number, source in enumerate(("tars/s-{0..1}.tar", "table/a.parquet?sig=1")):
            caption(source=f"{web.url}/{source}", to=(output := folder / f"{number}.jsonl"))
            assert len(lines(output)) == 2, source
