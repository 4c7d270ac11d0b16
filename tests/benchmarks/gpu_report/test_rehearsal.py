"""The whole report on a CPU, from a checkout with nothing built or installed."""

import json
import os
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from benchmarks.gpu_report import plan
from tests import ROOT

# docs/gpu.md lists these. Keep the list short, because a GPU machine may have no network.
LIBRARIES = """
    av click fastapi googleapis-common-protos grpcio grpcio-health-checking grpcio-reflection
    httptools httpx llguidance num2words opentelemetry-api pillow pillow-heif prometheus-client
    psutil pytest pytest-timeout pytest-xdist python-multipart sentencepiece torch transformers
    triton uvicorn uvloop
""".split()  # noqa: SIM905
# Skipped to save time. Other jobs run the same code and load the same checkpoints.
REPEATS = {
    *(f"kernels:{model}" for model in (plan.DENSE, plan.DENSE_AWQ)),
    *(f"graphs:{model}" for model in (plan.SMALL_AWQ, plan.EXPERTS)),
    *(f"tower:{model}" for model in (plan.SMALL_AWQ, plan.EXPERTS)),
    f"deterministic:{plan.EXPERTS}",
}


def distributions(names):
    """The named distributions and all their dependencies."""
    found, waiting = {}, [Requirement(name) for name in names]
    while waiting:
        wanted = waiting.pop()
        distribution = metadata.distribution(wanted.name)
        if (key := (distribution.name, *sorted(wanted.extras))) not in found:
            found[key] = distribution
            for needed in map(Requirement, distribution.requires or ()):
                extras = ({"extra": extra} for extra in wanted.extras or [""])
                if not needed.marker or any(map(needed.marker.evaluate, extras)):
                    waiting.append(needed)
    return found.values()


def link(distribution, site):
    """Symlinks a distribution's own files, and not a shared namespace such as opentelemetry."""
    source = Path(distribution.locate_file(""))
    files = {file for file in distribution.files if file.parts[0] not in ("..", "__pycache__")}
    packages = {file.parent for file in files if file.name == "__init__.py"}
    entries = {next((p for p in reversed(file.parents) if p in packages), file) for file in files}
    for entry in entries:
        if not (site / entry).exists():
            (site / entry).parent.mkdir(parents=True, exist_ok=True)
            (site / entry).symlink_to(source / entry)


@pytest.fixture
def bare(tmp_path):
    """Runs the report in a copy of the source, on a Python that has only LIBRARIES."""
    built = shutil.ignore_patterns("*.so", "*.egg-info")
    sources = "tandem", "gateway", "encoder_svc", "decoder_svc", "services"
    for folder in (*sources, "benchmarks", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / "checkout" / folder, ignore=built)
    shutil.copy(ROOT / "pyproject.toml", tmp_path / "checkout")
    venv.create(tmp_path / "python", symlinks=True)
    [site] = (tmp_path / "python").glob("lib/*/site-packages")
    for distribution in distributions(LIBRARIES):
        link(distribution, site)

    def run(*flags):
        python, out = tmp_path / "python/bin/python", tmp_path / "out"
        result = subprocess.run(
            [python, "-m", "benchmarks.gpu_report", out, *flags],
            cwd=tmp_path / "checkout",
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            capture_output=True,
            text=True,
        )
        return result, out

    return run


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_stage_passes_and_no_speed_is_recorded(bare):
    jobs = [job for job in plan.JOBS if job.name not in REPEATS]
    assert {job.stage for job in jobs} == set(plan.STAGES)
    result, out = bare("--rehearse", f"--only={','.join(job.name for job in jobs)}")
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr
    assert {file.name for file in out.iterdir()} == {"report.json", "report.log", "report.md"}
    report = json.loads((out / "report.json").read_text())
    assert report["rehearsal"] and "This is a rehearsal" in (out / "report.md").read_text()
    assert list(report["jobs"]) == [job.name for job in (plan.SETUP, *jobs)]
    assert {job["outcome"] for job in report["jobs"].values()} == {"passed"}

    timed = [row for job in plan.JOBS if job.is_timed for row in report["jobs"][job.name]["rows"]]
    assert {value for row in timed for value in row["cells"].values()} == {None}
    work = {row["name"] for row in timed if row["table"] == "Work"}
    assert work == {"Prefill", "The tower, for a photo"} | {
        f"A decode step at batch {batch}" for batch in ("1", "2", "1, AWQ")
    }
    verified = [row["name"] for row in report["jobs"]["serve:glm-4.5v"]["rows"]]
    assert {"glm-4.5v: image photo-0.jpg", "glm-4.5v: video clip.mp4"} < set(verified)


def report_command(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_report", *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_without_a_gpu_it_fails_and_says_why(tmp_path):
    result = report_command(tmp_path, "--only=graphs,serve:glm-4.5v")
    assert result.returncode == 1
    assert "needs a GPU, and torch" in result.stdout and "--rehearse" in result.stdout
    jobs = json.loads((tmp_path / "report.json").read_text())["jobs"]
    assert [job["stage"] for job in jobs.values()] == ["setup", *["graphs"] * 3, "serve"]
    assert [job["outcome"] for job in jobs.values()] == ["FAILED", *["not run"] * 4]


@pytest.mark.slow
def test_a_stage_that_needs_no_checkpoint_passes_alone(tmp_path):
    result = report_command(tmp_path, "--rehearse", "--only=gated_delta")
    assert result.returncode == 0, result.stdout
    assert "| States | 1.0e-04 |" in result.stdout


def test_an_unknown_stage_is_refused_with_the_known_ones(tmp_path):
    result = report_command(tmp_path, "--only=kernel")
    assert result.returncode == 2
    assert "'kernel' is no stage or job. These are: kernels, gated_delta" in result.stderr
