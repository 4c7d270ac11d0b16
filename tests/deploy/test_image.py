"""The image and the compose file. Only `make test-image` builds the image and runs it."""

import json
import os
import re
import subprocess
import time
import tomllib
from contextlib import suppress

import httpx
import pytest

from scripts.demo import draw_rolling_ball
from tandem.cli import commands
from tests import ROOT
from tests.deploy.chart import TIERS, Release, parsed
from tests.support.messages import user, video
from tests.support.tiers.ports import free_ports
from tests.support.tools import program

IMAGE = os.environ.get("TANDEM_TEST_IMAGE")
# Only a hang reaches this limit, even with a slow download of the model.
IMAGE_TIMEOUT_S = 1200


def instruction(name):
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    [only] = (line for line in lines if line.startswith(f"{name} "))
    return only.removeprefix(f"{name} ")


def default_of(tier, flag):
    return next(each.default for each in commands.commands[tier].params if each.name == flag)


def test_the_build_context_has_every_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["setuptools"]["package-dir"].values()
    needed = [*(folder.split("/")[0] for folder in packages), "setup.py"]
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"}
    assert {*needed, project["project"]["readme"]} <= kept


def test_the_image_has_the_extras_that_a_batch_job_can_need():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    [installed] = re.findall(r"pip install .* '\.\[(.*)\]'", (ROOT / "Dockerfile").read_text())
    assert set(installed.split(",")) == extras.keys() - {"dev", "plot", "ray"}


def test_the_images_own_command_listens_beyond_its_container():
    assert json.loads(instruction("ENTRYPOINT"))[-1] == "tandem"
    assert parsed(json.loads(instruction("CMD")))["host"] == "0.0.0.0"


def test_the_chart_runs_as_the_images_user():
    context = Release().template("decoder")["spec"]["securityContext"]
    assert instruction("USER") == f"{context['runAsUser']}:{context['runAsGroup']}"


def podman(*arguments):
    return subprocess.check_output(["podman", *arguments], text=True).strip()


@pytest.fixture
def container():
    """Runs the image with the chart's security settings. Yields its id and an HTTP client."""
    port, grpc_port = free_ports(2)
    name = podman(
        "run",
        "--detach",
        "--network=host",
        "--env=HF_HUB_*",
        f"--user={instruction('USER')}",
        "--read-only",
        "--read-only-tmpfs=false",
        "--volume=/tmp",
        "--volume=/models",
        "--cap-drop=ALL",
        "--security-opt=no-new-privileges",
        IMAGE,
        "serve",
        f"--port={port}",
        f"--grpc-port={grpc_port}",
    )
    url = f"http://127.0.0.1:{port}"
    with httpx.Client(base_url=url, timeout=IMAGE_TIMEOUT_S, trust_env=False) as http:
        yield name, http
    print(log_of(name))
    podman("rm", "--force", "--volumes", name)


def log_of(container):
    command = ["podman", "logs", container]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


@pytest.mark.skipif(not IMAGE, reason="`make test-image` builds an image for it")
@pytest.mark.timeout(2 * IMAGE_TIMEOUT_S)
def test_the_built_image_answers_about_a_video_on_a_read_only_root(container, tmp_path):
    name, http = container

    def is_ready():
        with suppress(httpx.TransportError):
            return http.get("/ready").is_success
        assert podman("inspect", "--format={{.State.Running}}", name) == "true"
        return False

    while not is_ready():  # The test's timeout ends a hang.
        time.sleep(0.5)
    draw_rolling_ball(tmp_path / "ball.mp4")
    question = user(video((tmp_path / "ball.mp4").read_bytes(), num_frames=2), "What is red?")
    body = {"messages": [question], "max_tokens": 24, "temperature": 0}
    reply = http.post("/v1/chat/completions", json=body).raise_for_status().json()
    answer = reply["choices"][0]["message"]["content"]
    print(answer)

    assert re.search("ball|circle", answer.lower())
    assert podman("exec", name, "id", "--user") == instruction("USER").split(":")[0]
    assert "ro" in podman("exec", name, "findmnt", "--noheadings", "-o", "OPTIONS", "/").split(",")
    podman("stop", f"--time={IMAGE_TIMEOUT_S}", name)
    assert podman("inspect", "--format={{.State.ExitCode}}", name) == "0"
    log = log_of(name)
    assert re.search(r"Using the \w+ kernels", log) and "Traceback" not in log


def test_compose_wires_the_tiers_to_each_other_and_to_jaeger(tmp_path):
    command = [
        program("docker-compose"),
        "--file",
        ROOT / "compose.yaml",
        "config",
        "--format=json",
    ]
    env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    services = json.loads(subprocess.check_output(command, env=env))["services"]
    settings = {tier: parsed(services[tier]["command"]) for tier in TIERS}

    for caller, callee in ("gateway", "encoder"), ("gateway", "decoder"), ("decoder", "encoder"):
        assert settings[caller][callee] == f"{callee}:{default_of(callee, 'port')}"
    for tier in TIERS:
        assert settings[tier]["host"] == "0.0.0.0"
        assert services[tier]["environment"]["OTEL_EXPORTER_OTLP_ENDPOINT"] == "http://jaeger:4318"
    published = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in published} == {"127.0.0.1"}
