"""What can be known of the image and the compose file without Docker's daemon."""

import json
import os
import subprocess
import tomllib

from tandem.cli import commands
from tests.deploy.chart import ROOT, TIERS, Release, parsed
from tests.support.tools import program


def instruction(name):
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    [only] = (line for line in lines if line.startswith(f"{name} "))
    return only.removeprefix(f"{name} ")


def default_of(tier, flag):
    return next(each.default for each in commands.commands[tier].params if each.name == flag)


def test_the_build_context_has_every_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = [*project["tool"]["setuptools"]["packages"]["find"]["where"], "setup.py"]
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"}
    assert {*needed, project["project"]["readme"]} <= kept


def test_the_images_own_command_listens_beyond_its_container():
    assert json.loads(instruction("ENTRYPOINT"))[-1] == "tandem"
    assert parsed(json.loads(instruction("CMD")))["host"] == "0.0.0.0"


def test_the_chart_runs_as_the_images_user():
    context = Release().template("decoder")["spec"]["securityContext"]
    assert instruction("USER") == f"{context['runAsUser']}:{context['runAsGroup']}"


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
