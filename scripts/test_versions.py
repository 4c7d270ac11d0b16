"""`make test-versions`: runs a few tests on the oldest and the newest allowed dependencies.

It uses only the standard library, so that CI can run --install-only before .venv exists.
micromamba makes the two environments, under build/versions. Each run updates the newest one's
libraries. To update its Python and torch, delete it. Other arguments go to pytest.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
TEST_TOOLS = [
    *("hypothesis", "jsonschema", "openai", "pandas"),
    *("psutil", "pytest", "pytest-timeout", "trustme"),
]
# Between them, these use every library that Tandem depends on.
TESTS = [
    "tests/versions",
    "tests/encoder/media",
    "tests/gateway/api/test_http.py",
    "tests/gateway/api/test_grpc.py",
    "tests/e2e/serving/test_right_answers.py",
    "tests/e2e/families/test_saved_states.py::test_verify_passes",
    "tests/gateway/api/test_files.py",
    "tests/gateway/api/test_markdown.py",
    "tests/gateway/api/test_openai_package.py",
    "tests/compute/test_embeddings.py",
    "tests/core/text/test_safe_template.py",
    "tests/core/text/test_template.py",
    "tests/core/text/test_tokenizer.py",
    "tests/encoder/families/test_towers.py::test_a_tower_gives_transformers_rows_on_the_kernels_and_on_torch",
    "tests/tandem/bench/test_other_servers.py::test_every_failure_is_counted_by_its_cause",
    "tests/tandem/batch/test_command.py::test_a_pod_takes_its_own_shard_and_file_and_a_terminal_gets_a_bar",
    "tests/tandem/batch/inputs/test_parquet.py",
    "tests/tandem/batch/inputs/test_text_formats.py",
    "tests/tandem/batch/inputs/test_webdataset.py",
    "tests/tandem/export/test_formats.py",
    "tests/gpu/test_kernels.py::test_norm_matches_the_reference",
    "tests/gpu/test_fused_tower.py::test_a_fused_tower_gives_transformers_rows[qwen2_5_vl-bfloat16]",
]


def floors() -> dict[str, str]:
    """The oldest allowed version of Python and of each library."""
    project = PYPROJECT["project"]
    python = f"python{project['requires-python']}"
    found = {}
    for requirement in [
        python,
        *project["dependencies"],
        *project["optional-dependencies"]["plot"],
        *project["optional-dependencies"]["parquet"],
    ]:
        match = re.match(r"([\w-]+)>=([\d.]+)", requirement)
        if match is None:
            sys.exit(f"pyproject.toml gives no oldest version for {requirement}. Add one with >=.")
        found[match[1]] = match[2]
    return found


def missed_floors(wanted: dict[str, str], installed: dict[str, str]) -> list[str]:
    """Lists the oldest versions that did not get installed. 2.0.0 matches 2, and 2.0.1 does not."""

    def plain(version: str) -> str:
        return re.sub(r"(\.0)+$", "", version)

    return [
        f"{name}>={floor}, but {installed.get(name, 'no version')} is installed"
        for name, floor in wanted.items()
        if plain(installed.get(name, "")) != plain(floor)
    ]


@dataclass(frozen=True)
class Environment:
    name: str
    # Python and torch come from conda-forge, because PyPI's torch brings several GB of CUDA.
    conda_packages: tuple[str, ...]
    resolution: str

    @property
    def prefix(self) -> Path:
        return ROOT / "build" / "versions" / self.name

    @property
    def python(self) -> Path:
        return self.prefix / "bin" / "python"

    def install(self) -> None:
        stamp, packages = self.prefix / "installed", [*self.conda_packages, "uv"]
        if not stamp.exists() or stamp.read_text() != " ".join(packages):
            shutil.rmtree(self.prefix, ignore_errors=True)
            create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
            subprocess.run([*create, "--prefix", self.prefix, *packages], check=True)
            stamp.write_text(" ".join(packages))
        excluded = self.prefix / "excluded.txt"
        excluded.write_text("torch\n")
        self._pip(
            "install",
            "--requirement",
            ROOT / "pyproject.toml",
            "--extra",
            "plot",
            "--extra",
            "parquet",
            "--upgrade",
            "--resolution",
            self.resolution,
            "--excludes",
            excluded,
        )
        # Install these separately, because they should not be at their oldest versions.
        # The newest pandas would upgrade NumPy.
        self._pip("install", *TEST_TOOLS, f"numpy=={self.libraries()['numpy']}")

    def libraries(self) -> dict[str, str]:
        listed = json.loads(self._pip("list", "--format", "json"))
        return {library["name"]: library["version"] for library in listed}

    def describe(self) -> str:
        python = subprocess.check_output([self.python, "--version"], text=True).strip()
        wanted = floors()
        libraries = [f"{name} {at}" for name, at in self.libraries().items() if name in wanted]
        return f"== {self.name}: {python}, {', '.join(libraries)}"

    def test(self, arguments: list[str]) -> subprocess.CompletedProcess[str]:
        # The kernels that `make` compiled into the source tree load in any version of Python.
        sources = PYPROJECT["tool"]["setuptools"]["packages"]["find"]["where"]
        path = os.pathsep.join(str(ROOT / folder) for folder in sources)
        # uv compiles no bytecode, so without this cache every tier would compile its imports.
        variables = {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": ""}
        variables["TRITON_INTERPRET"] = "1"  # So that tests/gpu runs on a CPU.
        with tempfile.TemporaryDirectory() as scratch:
            options = ["-q", "-p", "no:cacheprovider", "--basetemp", scratch]
            return subprocess.run(
                [self.python, "-m", "pytest", *options, *arguments],
                cwd=ROOT,
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )

    def _pip(self, *arguments: str | Path) -> str:
        command = [
            self.prefix / "bin" / "uv",
            "pip",
            *arguments,
            "--quiet",
            "--python",
            self.python,
        ]
        return subprocess.check_output(command, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--install-only", action="store_true")
    parser.add_argument("--only", choices=["oldest", "newest"])
    parser.add_argument("--newest-python", default="*", help="such as 3.13")
    options, pytest_arguments = parser.parse_known_args()
    if not shutil.which("micromamba"):
        sys.exit("These tests need micromamba, to get Python and torch from conda-forge.")

    wanted = floors()
    python = wanted.pop("python")
    oldest = Environment(
        "oldest", (f"python={python}", f"pytorch=={wanted['torch']}=cpu*"), "lowest-direct"
    )
    # The solver takes the newest Python that has a build of torch, and then the newest such build.
    newest = Environment(
        "newest", (f"python={options.newest_python}", f"pytorch>={wanted['torch']}=cpu*"), "highest"
    )
    chosen = [each for each in (oldest, newest) if options.only in (None, each.name)]

    for environment in chosen:
        environment.install()
        print(environment.describe(), flush=True)
    if oldest in chosen and (missed := missed_floors(wanted, oldest.libraries())):
        sys.exit("\n".join(["These floors cannot be installed together. Raise them:", *missed]))
    if options.install_only:
        return

    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda each: each.test(pytest_arguments or TESTS), chosen))
    for environment, result in zip(chosen, results, strict=True):
        print(f"== {environment.name}\n{result.stdout}", end="")
    sys.exit(any(result.returncode for result in results))


if __name__ == "__main__":
    main()
