import functools
import json

import pytest

from tandem_core.model.checkpoint import Checkpoint
from tests.support.models import tiny as tiny_checkpoints


@pytest.fixture(scope="session")
def written(tmp_path_factory, tiny):
    """A function that returns a tiny checkpoint by its name. Each is written only once."""

    @functools.cache
    def write(name, settings):
        if name == "smolvlm":
            return Checkpoint(tiny)
        folder = tmp_path_factory.mktemp(name)
        return Checkpoint(tiny_checkpoints.write(name, folder, **json.loads(settings)))

    return lambda name, **settings: write(name, json.dumps(settings))
