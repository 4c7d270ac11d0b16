"""Running Helm on the chart, and reading what it renders."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import yaml

from tandem.cli import commands
from tests import ROOT
from tests.support.tools import program

CHART = ROOT / "helm" / "tandem"
TIERS = ("gateway", "encoder", "decoder")
EXAMPLES = {path.stem: path for path in sorted((CHART / "examples").glob("*.yaml"))}
EVERYTHING = EXAMPLES["gpu-pools"], EXAMPLES["batch"]


def helm(*arguments, values=(), kubeconfig=None):
    """`values` holds files and dicts. Helm is never shown the user's own cluster or settings."""
    with tempfile.TemporaryDirectory() as home:
        if kubeconfig is None:
            kubeconfig = Path(home, "no-cluster")
            kubeconfig.touch(0o600)
        command = [program("helm"), *arguments, "--kubeconfig", kubeconfig]
        for number, given in enumerate(values):
            file = Path(home, f"{number}.yaml")
            file.write_text(given.read_text() if isinstance(given, Path) else yaml.dump(given))
            command += ["--values", file]
        env = {"HOME": home, "PATH": os.environ["PATH"]}
        return subprocess.run(command, env=env, capture_output=True, text=True)


class Release:
    def __init__(self, *values, name="vlm", namespace="ml"):
        rendered = helm("template", name, CHART, "--namespace", namespace, values=values)
        assert rendered.returncode == 0, rendered.stderr
        self.objects = list(filter(None, yaml.safe_load_all(rendered.stdout)))

    def all(self, kind):
        return {part_of(each): each for each in self.objects if each["kind"] == kind}

    def spec(self, kind, part):
        return self.all(kind)[part]["spec"]

    def template(self, part):
        return self.spec("Job" if part == "batch" else "Deployment", part)["template"]

    def container(self, part):
        [only] = self.template(part)["spec"]["containers"]
        return only

    def settings(self, part):
        """What Tandem's own parser makes of the container's arguments."""
        container = self.container(part)
        return parsed([*container["command"][1:], *map(expanded, container["args"])])


def part_of(manifest):
    return manifest["metadata"]["labels"]["app.kubernetes.io/component"]


def selects(selector, manifest):
    return selector.items() <= manifest["metadata"]["labels"].items()


def expanded(text, env=None):
    """As the kubelet reads an argument or a variable: $$ is $, and $(NAME) is NAME's value."""
    env = env or {"HOME": "/tmp"}
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda found: "$" if found[0] == "$$" else env.get(found[1], found[0]),
        text,
    )


def parsed(arguments):
    """Parses a command line. An unknown flag or a bad value raises, but paths need not exist."""
    command = commands.commands[arguments[0]]
    context = command.context_class(command)
    given, extra, _ = command.make_parser(context).parse_args(list(arguments[1:]))
    assert not extra
    return {
        parameter.name: value
        if parameter.type.name in ("path", "file", "directory") or not isinstance(value, str | bool)
        else parameter.type.convert(value, parameter, context)
        for parameter in command.params
        if isinstance(value := given.get(parameter.name), str | bool | tuple | list)
    }


def shipped(name):
    text = (CHART / "files" / name).read_text()
    return json.loads(text) if name.endswith(".json") else yaml.safe_load(text)
