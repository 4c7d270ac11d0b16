"""Other projects' clients ask SmolVLM2-256M about a picture, in their default modes.

Each program in programs/ runs in the environment that `make clients` installs.
"""

import os
import subprocess
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from tandem_core.model.checkpoint import DEFAULT_MODEL, Checkpoint
from tests import ROOT
from tests.support.tools import program

pytestmark = [pytest.mark.slow, pytest.mark.real_model]

PROGRAMS = Path(__file__).parent / "programs"
NO_TELEMETRY_OR_DOWNLOADS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # Otherwise it reads a .env file.
    "OTEL_SDK_DISABLED": "true",
}


@pytest.fixture(scope="module")
def python():
    return program(str(ROOT / "build/clients/bin/python"))


@pytest.fixture(scope="module")
def variables(python, tiers, tmp_path_factory):
    """The clients' whole environment, so that they see no proxy and none of the user's keys."""
    home = tmp_path_factory.mktemp("clients")
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse([128, 128, 384, 384], "red")
    picture.save(home / "circle.png")

    model = Checkpoint.find(DEFAULT_MODEL).folder
    # The picture is one tile, and the short context ends an answer that repeats itself.
    flags = {"served_model_name": "smol", "mm_processor_kwargs": '{"max_pixels": 262144}'}
    encoder = tiers.start("encoder", model)
    server = tiers.server(model, encoder, max_model_len=1024, gateway_flags=flags)
    return NO_TELEMETRY_OR_DOWNLOADS | {
        "HOME": str(home),
        "PATH": os.defpath,
        "PYTHONPATH": str(PROGRAMS),
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": "unused",
        "MODEL": "smol",
        "PICTURE": str(home / "circle.png"),
    }


@pytest.mark.parametrize("client", ["openai", "instructor", "pydantic_ai", "langchain", "litellm"])
def test_the_client_learns_that_the_circle_is_red(python, variables, client):
    command = [python, PROGRAMS / f"use_{client}.py"]
    status = subprocess.call(command, env=variables, cwd=variables["HOME"])
    assert status == 0
