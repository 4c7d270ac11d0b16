from contextlib import ExitStack

import pytest
import torch

from tests.families.serving import served


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """Tiny models gain nothing from more, whose spinning would slow the tiers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def family_named(tmp_path_factory):
    """Starts each family's server once."""
    started = {}
    with ExitStack() as stack:

        def named(name):
            if name not in started:
                started[name] = stack.enter_context(served(name, tmp_path_factory.mktemp(name)))
            return started[name]

        yield named
