"""pyproject.toml names every library that Tandem imports, with its oldest version."""

import ast
import re
import sys
from itertools import chain

import pytest

from scripts.test_versions import PYPROJECT, ROOT, floors, missed_floors

# Where a module's name does not give the library's. The longest match counts.
LIBRARY_OF = {
    "PIL": "pillow",
    "backports": "backports-zstd",
    "botocore": "s3fs",  # It chooses this library's version, as gcsfs does for the next.
    "google.auth": "gcsfs",
    "google.protobuf": "protobuf",
    "google.rpc": "googleapis-common-protos",
    "grpc": "grpcio",
    "grpc_health": "grpcio-health-checking",
    "grpc_reflection": "grpcio-reflection",
    "markdown_it": "markdown-it-py",
    "opentelemetry": "opentelemetry-api",
    "opentelemetry.exporter.otlp.proto.grpc": "opentelemetry-exporter-otlp-proto-grpc",
    "opentelemetry.exporter.otlp.proto.http": "opentelemetry-exporter-otlp-proto-http",
    "opentelemetry.sdk": "opentelemetry-sdk",
    "yaml": "pyyaml",
}


def imported_modules():
    for package in PYPROJECT["tool"]["setuptools"]["package-dir"].values():
        for file in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield node.module


def library_of(module):
    matches = [name for name in LIBRARY_OF if f"{module}.".startswith(f"{name}.")]
    return LIBRARY_OF[max(matches, key=len)] if matches else module.split(".")[0].replace("_", "-")


def test_every_imported_library_has_a_floor():
    own = {"compression", *sys.stdlib_module_names, *PYPROJECT["tool"]["setuptools"]["package-dir"]}
    libraries = {library_of(name) for name in imported_modules() if name.split(".")[0] not in own}
    assert "starlette" in libraries
    # `make test-versions` does not install every extra, but each must name its floors.
    extras = chain(*PYPROJECT["project"]["optional-dependencies"].values())
    optional = {match[1] for each in extras if (match := re.match(r"([\w-]+)(\[\w+\])?>=", each))}
    assert libraries - floors().keys() - optional == set()


@pytest.mark.parametrize(
    ("floor", "installed", "is_met"),
    [("2", "2.0.0", True), ("2.10", "2.10.0", True), ("2.1", "2.10", False), ("2", "2.0.1", False)],
)
def test_only_the_floor_itself_counts_as_testing_it(floor, installed, is_met):
    assert (not missed_floors({"numpy": floor}, {"numpy": installed})) == is_met


def test_a_library_that_is_not_installed_misses_its_floor():
    assert missed_floors({"av": "18"}, {}) == ["av>=18, but no version is installed"]
