import importlib.metadata
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from tandem.batch.errors import BatchError
from tandem.batch.extras import require

PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
PIP = [sys.executable, "-m", "pip", "install"]


def advised_command(extra):
    with pytest.raises(BatchError, match=r"Reading needs absent\.part ") as raised:
        require("absent.part", extra, "Reading")
    return shlex.split(str(raised.value).partition("Run: ")[2])


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"dev"}))
def test_a_missing_extra_gives_a_command_that_needs_no_checkout(extra, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert advised_command(extra) == [*PIP, *EXTRAS[extra]]


def test_an_environment_without_pip_gets_the_command_of_uv(monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setattr(shutil, "which", {"uv": "/bin/uv"}.get)
    assert advised_command("s3") == ["uv", "pip", "install", "--python", PIP[0], *EXTRAS["s3"]]


def test_a_tandem_that_is_not_installed_names_the_missing_package(monkeypatch):
    def not_installed(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(importlib.metadata, "requires", not_installed)
    assert advised_command("s3") == [*PIP, "absent"]
