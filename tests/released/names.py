"""Lists the names that users' programs depend on, one on each line.

Run it as a script in an install of the released commit to renew names.txt. It uses only released
interfaces, so it runs on any release. CONTRIBUTING.md has the steps.
"""

import dataclasses
import inspect
import json
import socket
import sys
import typing
from pathlib import Path

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

import tandem
from tandem.cli import commands


def all_names(root):
    """`root` is the checkout, for its Helm chart."""
    values = yaml.safe_load((root / "helm/tandem/values.yaml").read_text())
    schema = json.loads((root / "helm/tandem/values.schema.json").read_text())
    return {
        *command_names(),
        *python_names(),
        *server_names(),
        *(f"chart {path}" for path in keys_in(values)),
        *(f"chart {path}" for path in properties_in(schema, schema)),
    }


def command_names():
    for name, command in commands.commands.items():
        yield f"command {name}"
        for parameter in command.params:
            for spelling in parameter.opts:
                yield f"flag {name} {spelling}"
            variables = parameter.envvar or []
            for variable in [variables] if isinstance(variables, str) else variables:
                yield f"variable {variable}"


def python_names():
    for name in tandem.__all__:
        exported = getattr(tandem, name)
        yield f"python {name}"
        yield from parameters_of(name, exported)
        if dataclasses.is_dataclass(exported):
            yield from (f"python {name}.{field.name}" for field in dataclasses.fields(exported))
        if inspect.isclass(exported):
            for attribute in set(dir(exported)) - set(dir(Exception)):
                if not attribute.startswith("_"):
                    yield f"python {name}.{attribute}"
                    yield from parameters_of(f"{name}.{attribute}", getattr(exported, attribute))


def parameters_of(name, value):
    if not (inspect.isroutine(value) or inspect.isfunction(getattr(value, "__init__", None))):
        return
    for position, parameter in enumerate(inspect.signature(value).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"python {name}({position}: {parameter.name})"
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"python {name}({parameter.name}=)"
        elif typing.get_origin(parameter.annotation) is typing.Unpack:
            [keywords] = typing.get_args(parameter.annotation)
            yield from (f"python {name}({keyword}=)" for keyword in keywords.__annotations__)


def server_names():
    """Serves the default model. Batch jobs store its fingerprint, so that must not change."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        if sys.platform != "linux":  # Only Linux lets the server bind a port that is held.
            reserved.close()
        with (
            tandem.launch(port=port, device="cpu", replica_timeout=300) as client,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300) as http,
        ):
            yield f"fingerprint {client.describe().fingerprint}"
            yield from route_names(http.get("/openapi.json").json())
            # The gateway leaves out the metrics of a tier that is slow to answer, so ask again.
            metrics = ""
            while not ("tandem_encoder_" in metrics and "tandem_decoder_" in metrics):
                metrics = http.get("/metrics").text
            yield from metric_names(metrics)


def route_names(openapi):
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            yield f"route {method.upper()} {path}"
            for body in operation.get("requestBody", {}).get("content", {}).values():
                yield from (f"field {path} {key}" for key in properties_in(body["schema"], openapi))


def metric_names(text):
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if sample.name.startswith("tandem_"):
                yield f"metric {sample.name}"
                for label, value in sample.labels.items():
                    if label not in ("le", "replica"):
                        yield f"metric {sample.name} {label}={value}"


def keys_in(values):
    for key, value in values.items():
        yield key
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in keys_in(value))


def properties_in(schema, document):
    """The dotted path of every property in a JSON Schema. `document` resolves its references."""
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        target = document
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        yield from properties_in(target, document)
    for key in ("anyOf", "oneOf", "allOf"):
        for alternative in schema.get(key, []):
            yield from properties_in(alternative, document)
    yield from properties_in(schema.get("items"), document)
    for name, inner in schema.get("properties", {}).items():
        yield name
        yield from (f"{name}.{path}" for path in properties_in(inner, document))


if __name__ == "__main__":
    print(*sorted(all_names(Path.cwd())), sep="\n")
