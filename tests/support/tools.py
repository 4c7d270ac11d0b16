"""Programs that some tests drive, and that pip cannot install."""

import os
import shutil

import pytest


def program(*names):
    """The first of these programs that is installed. If none is, the test skips, or fails in CI."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    give_up = pytest.fail if os.environ.get("TANDEM_TEST_REQUIRE_TOOLS") else pytest.skip
    return give_up(f"{names[0]} is not installed")
