from contextlib import ExitStack

import pytest

from tests.e2e.families.serving import served


@pytest.fixture(scope="module")
def family_named(tmp_path_factory):
    """Returns a function that starts a family's server on first use, and then reuses it."""
    started = {}
    with ExitStack() as stack:

        def named(name):
            if name not in started:
                started[name] = stack.enter_context(served(name, tmp_path_factory.mktemp(name)))
            return started[name]

        yield named
