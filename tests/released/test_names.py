"""Every released name still exists. names.txt lists those of the last release."""

from pathlib import Path

import pytest

from tests import ROOT
from tests.released.names import all_names

RELEASED = set(Path(__file__).with_name("names.txt").read_text().splitlines())


def test_the_list_has_every_kind_of_name():
    kinds = {line.split()[0] for line in RELEASED}
    assert kinds == {
        *("command", "flag", "variable", "python"),
        *("route", "field", "metric", "chart", "fingerprint"),
    }


@pytest.mark.real_model
def test_no_released_name_is_gone():
    assert sorted(RELEASED - all_names(ROOT)) == []
