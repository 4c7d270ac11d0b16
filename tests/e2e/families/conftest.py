from contextlib import ExitStack

import pytest

from tests.e2e.families.serving import served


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
