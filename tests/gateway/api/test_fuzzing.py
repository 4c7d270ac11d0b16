"""Requests made from the gateway's own OpenAPI description, valid and not, never get a 5xx."""

import subprocess
import sys
from pathlib import Path


def test_schemathesis_finds_no_server_error(cramped, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{cramped.url}/openapi.json"]
    command += ["--checks=not_a_server_error", "--mode=all", "--phases=examples,fuzzing"]
    command += ["--seed=1", "--max-examples=40", "--suppress-health-check=all", "--no-shrink"]
    before = cramped.decoder_state().generated_tokens
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert cramped.decoder_state().generated_tokens > before, "some must have reached the model"
