"""A Captioner on a real Ray."""

import threading
from importlib.util import find_spec

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tandem_core.errors import Overloaded
from tests.support.tiers.cluster import PATIENCE_S, eventually
from tests.tandem.batch.jobs import SHORT_CAPTIONS
from tests.tandem.ray.local_ray import driver

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("ray"), reason="it needs Ray")]


def test_each_row_comes_out_once_after_a_kill_and_an_overload(proxy, client, folder):
    # Of the six blocks, the first has only failures, and the others have none.
    paths = [f"{folder}/{number}.{'gone' if number < 4 else 'png'}" for number in range(24)]
    (folder / "in").mkdir()
    for start in range(0, 24, 4):
        rows = [{"id": at, "path": paths[at], "tags": ["a"]} for at in range(start, start + 4)]
        pq.write_table(pa.Table.from_pylist(rows), folder / "in" / f"{start:02}.parquet")
    released, refused = threading.Event(), threading.Event()

    def before(name, _):
        if name in last_rows():  # A block's last row.
            released.wait(PATIENCE_S)
        if name == "22.png" and not refused.is_set():
            refused.set()
            raise Overloaded("The queue is full.")

    def last_rows():
        return [name for name in proxy.requested_files if int(name.partition(".")[0]) % 4 == 3]

    proxy.before = before
    arguments = proxy.address, folder / "in", folder / "out"
    with driver("tests.tandem.ray.killed_job", folder, *arguments) as job:
        eventually(lambda: len(last_rows()) == 2 or job.poll() is not None)
        processes = psutil.Process(job.pid).children(recursive=True)
        workers = [each for each in processes if "Captioner" in " ".join(each.cmdline())]
        assert len(workers) == 2
        workers[0].kill()
        released.set()
        assert job.wait(PATIENCE_S) == 0

    assert not any(each.is_running() for each in processes)
    assert refused.is_set() and len(last_rows()) == 6, "Ray must have done one block again"
    files = list((folder / "out").iterdir())
    assert len(files) > 1 and len({pq.read_schema(file).remove_metadata() for file in files}) == 1
    rows = pq.read_table(folder / "out").sort_by("id").to_pylist()
    assert [(row["id"], row["tags"]) for row in rows] == [(at, ["a"]) for at in range(24)]
    assert [row["error"]["code"] for row in rows[:4]] == ["invalid_media"] * 4
    options = dict(SHORT_CAPTIONS, temperature=0)
    prompt = options.pop("prompt")
    expected = [client.ask(prompt, path, **options).text for path in paths[4:]]
    assert [row["caption"] for row in rows[4:]] == expected and len(set(expected)) > 1
