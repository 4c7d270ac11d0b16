import shutil

import pytest

from tandem import Client
from tandem.batch import run_batch
from tests.support.messages import clip, scene
from tests.tandem.batch.jobs import SHORT_CAPTIONS, write_rows


@pytest.fixture(scope="session")
def _media_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drawn")
    for number in range(80):
        scene(number, (48, 32)).save(folder / f"{number}.png")
    (folder / "clip.mp4").write_bytes(clip(frames=50))
    (folder / "page.png").write_text("<html>Not found</html>")
    return folder


@pytest.fixture
def folder(_media_files, tmp_path):
    """80 images, a 5 s video, and a page.png that is really HTML."""
    return shutil.copytree(_media_files, tmp_path / "job")


@pytest.fixture
def output(folder):
    return folder / "out.jsonl"


@pytest.fixture
def errors(folder):
    return folder / "out.errors.jsonl"


@pytest.fixture
def address(server):
    return server.tiers[0].address


@pytest.fixture
def caption(address, folder, output):
    """Runs a job over `rows`, or over the existing manifest if there are none."""

    def caption(rows=None, *, via=address, source=folder / "in.jsonl", to=output, **settings):
        if rows is not None:
            write_rows(source, rows)
        with Client(via) as client:
            return run_batch(client, source, to, **SHORT_CAPTIONS | settings)

    return caption
