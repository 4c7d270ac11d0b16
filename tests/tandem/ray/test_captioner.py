"""A Captioner, called with batches as Ray makes them. No Ray is started."""

import subprocess
import sys
from itertools import count

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from tandem import BatchError, BatchStopped, InvalidRequest, Media
from tandem_core.errors import DeadlineExceeded, InvalidApiKey, Overloaded, Unavailable
from tests.support.messages import clip
from tests.tandem.batch.jobs import SHORT_CAPTIONS

FORMATS = ["numpy", "pandas", "pyarrow"]


@pytest.fixture
def captioner(proxy, folder):
    pytest.importorskip("ray")
    from tandem.ray import Captioner

    def captioner(address=proxy.address, **arguments):
        return Captioner(address, **SHORT_CAPTIONS | {"media_root": folder} | arguments)

    return captioner


@pytest.fixture
def expected(client, folder):
    def expected(*files, prompt=SHORT_CAPTIONS["prompt"]):
        media = [folder / file if isinstance(file, str) else file for file in files]
        options = {name: value for name, value in SHORT_CAPTIONS.items() if name != "prompt"}
        return client.ask(prompt, *media, temperature=0, **options).text

    return expected


def batch_of(batch_format="numpy", **columns):
    from ray.data.block import BlockAccessor

    block = BlockAccessor.batch_to_block(columns)
    return BlockAccessor.for_block(block).to_batch_format(batch_format)


def codes(table):
    return [error and error["code"] for error in table["error"].to_pylist()]


def test_importing_tandem_does_not_import_ray():
    code = "import sys, tandem; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("batch_format", FORMATS)
def test_every_kind_of_cell_gets_the_caption_of_its_file(captioner, expected, folder, batch_format):
    names = ["0.png", "1.png"]
    data = [(folder / name).read_bytes() for name in names]
    images = [Image.open(folder / name) for name in names]
    arrays = [np.asarray(image) for image in images]
    captions = [expected(name) for name in names]
    assert captions[0] != captions[1]
    for columns in (
        {"item": names, "md5": [b"\1" * 16] * 2},
        {"url": [(folder / name).as_uri() for name in names]},
        {"bytes": data, "path": ["gone.png"] * 2},
        {"payload": data},
        {"image": arrays, "path": ["gone.png"] * 2, "embedding": np.ones((2, 3))},
        {"image": images},
        {"photo": [{"bytes": data[0], "path": None}, {"bytes": None, "path": names[1]}]},
    ):
        table = captioner()(batch_of(batch_format, **columns))
        assert table["caption"].to_pylist() == captions, (list(columns), table["error"])
        assert table.column_names[: len(columns)] == list(columns)
    for files in (names, data, arrays):
        table = captioner()(batch_of(batch_format, images=[files, files[:1]]))
        assert table["caption"].to_pylist() == [expected(*names), captions[0]]
        assert files is arrays or pa.types.is_list(table["images"].type)


@pytest.mark.parametrize("batch_format", FORMATS)
def test_bad_rows_have_errors_and_change_no_type(captioner, folder, batch_format):
    (folder / "page.png").write_text("<html>Not found</html>")
    call = captioner(ask={"mood": "How does it feel?"})
    bad = call(batch_of(batch_format, path=["gone.png", "page.png", None] * 10))
    good = call(batch_of(batch_format, path=["0.png"]))
    empty = call(pa.table({"path": pa.array([], pa.string())}))

    assert codes(bad) == ["invalid_media", "invalid_media", "invalid_request"] * 10
    assert "gone.png does not exist" in bad["error"][0]["message"].as_py()
    assert codes(good) == [None] and bad["caption"].null_count == 30
    assert bad.schema == good.schema == empty.schema


def test_an_array_that_is_no_image_fails_its_row(captioner):
    table = captioner()(batch_of(image=np.ones((1, 8, 8, 3), np.float32)))
    assert "must be uint8" in table["error"][0]["message"].as_py()


def test_cells_fill_the_template_and_choose_the_part_of_a_video(captioner, expected, folder):
    (folder / "clip.mp4").write_bytes(clip(frames=50))
    call = captioner(prompt=None, prompt_template="Is it {info.title}?", ask={"mood": "Mood?"})
    cells = {"video": ["clip.mp4"], "start_s": [2.5], "usage": ["own"]}
    unfilled = call(batch_of(**cells, info=[{"title": None}]))
    [row] = call(batch_of(**cells, info=[{"title": "{x}"}])).to_pylist()

    part = Media(folder / "clip.mp4", start_s=2.5)
    assert codes(unfilled) == ["invalid_request"]
    assert row["caption"] == expected(part, prompt="Is it {x}?")
    assert row["mood"] == expected(part, prompt="Mood?")
    assert min(row["timestamps_s"]) >= 2.5 and row["input_usage"] == "own"


def test_what_was_cut_or_assumed_is_reported(captioner):
    call = captioner(prompt=None, pages="1", ignore_eos=True)
    table = call(batch_of(path=["0.png"] * 2, prompt=[None, "What?"]))
    assert codes(table) == ["invalid_request", None]
    row = table.to_pylist()[1]
    assert row["finish_reason"] == "length" and row["usage"]["completion_tokens"] == 4
    assert len(row["warnings"]) == 1


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"max_token": 3}, InvalidRequest, "Did you mean max_tokens"),
        ({"address": "http://127.0.0.1"}, InvalidRequest, "gRPC address"),
        ({"temperature": -1}, BatchError, "temperature must be"),
        ({"column": "file"}, BatchError, "no column 'file'"),
        ({"prompt": None}, BatchError, "no prompt"),
        ({"prompt": None, "prompt_template": "{titel}"}, BatchError, "titel"),
        ({"caption_column": None}, BatchError, "a column 'caption' already"),
        ({"ask": {"title": "Title?"}}, BatchError, "a column 'title' already"),
    ],
)
def test_a_bad_argument_fails_before_any_row(captioner, proxy, arguments, kind, cause):
    batch = batch_of(path=["0.png"], title=["a"], caption=["old"])
    with pytest.raises(kind, match=cause) as raised:
        captioner(**{"caption_column": "new"} | arguments)(batch)
    assert not proxy.requested_files and not isinstance(raised.value, BatchStopped)


def failing(error, times=float("inf")):
    tries = count(1)

    def before(*_):
        if next(tries) <= times:
            raise error

    return before


def test_a_refused_key_fails_at_once(captioner, proxy):
    proxy.before = failing(InvalidApiKey("The key is wrong."))
    with pytest.raises(BatchError, match="The key is wrong"):
        captioner()(batch_of(path=["0.png"]))
    assert proxy.requested_files == ["0.png"]


@pytest.mark.parametrize("kind", [Overloaded, Unavailable, DeadlineExceeded])
def test_a_pools_fault_is_waited_for_and_then_raised(captioner, proxy, kind):
    batch, impatient = batch_of(path=["0.png"]), captioner(outage_timeout=0)
    proxy.before = failing(kind("The pool is in trouble."))
    with pytest.raises(BatchStopped, match="The pool is in trouble"):
        impatient(batch)

    proxy.before = failing(kind("The pool is in trouble."), times=4)
    assert codes(captioner()(batch)) == codes(impatient(batch)) == [None]


def test_a_worker_that_starts_during_an_outage_raises_it_from_the_call(captioner, folder):
    call = captioner(f"unix:{folder}/stopped", outage_timeout=0.3)
    with pytest.raises(BatchStopped, match=r"no work for 0\.3 s"):
        call(batch_of(path=["0.png"]))


def test_a_file_that_times_out_on_a_healthy_pool_fails_its_row(captioner, proxy):
    def before(name, _):
        if name == "0.png":
            raise DeadlineExceeded("It took too long.")

    proxy.before = before
    assert codes(captioner()(batch_of(path=["0.png", "1.png"]))) == ["deadline_exceeded", None]


def test_an_alert_is_a_float_in_every_block(captioner):
    call = captioner(prompt=None, alert={"fire": "Is there a fire?"})
    good, bad = (call(batch_of(path=[name])) for name in ("0.png", "gone.png"))
    assert (codes(good), codes(bad)) == ([None], ["invalid_media"])
    assert good.schema == bad.schema and "caption" not in good.column_names
    assert good["alerts"].type == pa.struct({"fire": pa.float64()})
    [row] = good.to_pylist()
    assert (row["alerts"]["fire"] is None) == bool(row["warnings"])
