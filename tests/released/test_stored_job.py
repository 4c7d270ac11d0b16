"""Release 66b7e0c wrote the files in stored_job/, on the model of `write_model`.

It was killed in the middle of the job. It read only the first page of pages.tiff, refused
no_end_marker.jpg, and took the 4 s of program_stream.mpg for 24 s.
"""

import json
import shutil

import pytest

from tandem import Client, run_batch
from tandem_core import contract
from tandem_core.v1.gateway_pb2 import Media
from tests.released.stored_model import STORED_JOB, write_model
from tests.support.tiers.inner_calls import lease
from tests.tandem.batch.jobs import SHORT_CAPTIONS, ids, lines


@pytest.fixture(scope="module")
def upgraded(tiers, tiny, tmp_path_factory):
    model = write_model(tiny, tmp_path_factory.mktemp("model"))
    return tiers.server(model, tiers.start("encoder", model))


def test_the_job_is_finished_with_no_row_lost_or_doubled(upgraded, tmp_path, caplog):
    folder = shutil.copytree(STORED_JOB / "job", tmp_path / "job")
    output, errors = folder / "out.jsonl", folder / "out.errors.jsonl"
    before = output.read_bytes()

    def resume(**flags):
        """Returns the id and the start of each new line."""
        count = len(lines(output))
        with Client(upgraded.tiers[0].address) as client:
            run_batch(client, folder / "in.jsonl", output, window=2, **SHORT_CAPTIONS, **flags)
        return sorted((line["id"], line.get("start_s")) for line in lines(output)[count:])

    assert resume() == [(4, 2), (6, 0), (6, 2), (7, None), (8, None)]
    assert ids(errors) == [2]
    assert "program_stream.mpg had 12 windows in an earlier run, and now has 2" in caplog.text
    assert resume(retry_failed=True) == [(2, None)]
    assert (resume(), ids(errors)) == ([], [])
    assert output.read_bytes().startswith(before)


@pytest.mark.parametrize("kept_new_lines", [0, 1])
def test_a_video_that_is_now_shorter_is_done_again_once(upgraded, tmp_path, caplog, kept_new_lines):
    folder = shutil.copytree(STORED_JOB / "job", tmp_path / "job")
    output = folder / "out.jsonl"

    def resume():
        caplog.clear()
        with Client(upgraded.tiers[0].address) as client:
            run_batch(client, folder / "in.jsonl", output, window=2, **SHORT_CAPTIONS)

    def revised():
        return [line for line in lines(output) if line["id"] == 5 and "revision" in line["tandem"]]

    def drop(unwanted):
        kept = (json.dumps(line) + "\n" for line in lines(output) if line not in unwanted)
        output.write_text("".join(kept))

    # Both windows of the true 4 s have a line, but those lines cover a sixth of the video.
    drop([line for line in lines(output) if line["id"] == 5 and line["start_s"] > 4])
    resume()
    assert "All of it is captioned again" in caplog.text
    drop(revised()[kept_new_lines:])  # As if that run was killed.
    resume()
    assert sorted((line["start_s"], line["end_s"]) for line in revised()) == [(0, 2), (2, 4)]
    finished = output.read_bytes()
    (folder / "program_stream.mpg").unlink()  # A row that is still to do would now fail.
    resume()
    assert (output.read_bytes(), ids(folder / "out.errors.jsonl")) == (finished, [2])


def test_a_folder_job_goes_on_and_takes_the_pdf_that_it_had_skipped(upgraded, tmp_path):
    folder = shutil.copytree(STORED_JOB / "folder_job", tmp_path / "job")
    output = folder / "out.jsonl"
    with Client(upgraded.tiers[0].address) as client:
        report = run_batch(client, folder / "files", output, prompt="Describe it.", max_tokens=2)
    done = sorted((line["path"], line.get("pages")) for line in lines(output))
    assert (done, report.resumed) == ([("a.png", None), ("b.pdf", [1, 2]), ("c.png", None)], 1)


@pytest.mark.parametrize("name", ["photo.jpg", "clip.mp4"])
def test_ordinary_files_keep_their_handles(upgraded, name):
    """Old and new replicas find each other's embeddings and cached prefixes by these."""
    item = Media(name=name, data=(STORED_JOB / "job" / name).read_bytes())
    with lease(upgraded, [item]) as (plan, _):
        handles = [span.handle.hex() for span in contract.spans_of(plan.layouts[0])]
    assert handles == json.loads((STORED_JOB / "handles.json").read_text())[name]
