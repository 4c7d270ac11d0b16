"""Finds the configs, tokenizers and indexes of real models. They are not in the repository."""

import os
from pathlib import Path

import pytest

from tests import ROOT

_FOLDER = Path(os.environ.get("TANDEM_TEST_CHECKPOINTS") or ROOT.parent / "shared/checkpoints")


def published(name):
    if not (path := _FOLDER / name).exists():
        pytest.skip(f"{name} is not in the folder that TANDEM_TEST_CHECKPOINTS names")
    return path
