"""buf lints proto/, and checks that it is compatible with the last release."""

import os
import shutil
import subprocess

import pytest

from tests import ROOT
from tests.support.tools import program

BREAKING = ("breaking", "--against", "proto/released.binpb")


@pytest.fixture
def buf(tmp_path):
    """Runs on a copy, which a test may edit."""
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    return lambda *arguments: subprocess.run(
        [program("buf"), *arguments], cwd=tmp_path, env=env, capture_output=True, text=True
    )


@pytest.mark.parametrize("check", [("lint",), BREAKING], ids=["lint", "breaking"])
def test_the_contract_passes(buf, check):
    checked = buf(*check)
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.parametrize(
    ("check", "old", "new", "words"),
    [
        (BREAKING, "fingerprint = 2;", "fingerprint = 99;", "was deleted"),
        (BREAKING, "fingerprint = 2;", "thumbprint = 2;", "changed name"),
        (BREAKING, "string fingerprint", "uint32 fingerprint", "changed type"),
        (("lint",), "fingerprint = 2;", "fingerPrint = 2;", "lower_snake_case"),
    ],
    ids=["number", "name", "type", "style"],
)
def test_a_bad_change_is_caught(buf, tmp_path, check, old, new, words):
    file = tmp_path / "proto/tandem/v1/replica.proto"
    file.write_text(file.read_text().replace(old, new))

    checked = buf(*check)
    assert checked.returncode != 0
    assert words in checked.stdout
