"""The checks of the fault benchmarks must fail when something is wrong."""

import json
import sys
from types import SimpleNamespace

import pytest

from benchmarks.faults.growth import Growth
from benchmarks.faults.job import FaultyRun, Job
from benchmarks.faults.pool import Pool, replicas_in
from benchmarks.faults.videos import Videos
from tests.support.patience import PATIENCE_S, eventually


@pytest.mark.parametrize("leak", [None, "memory", "descriptors", "disk"])
def test_each_kind_of_leak_is_found(tmp_path, leak):
    used = {"memory": 0, "descriptors": 0, "disk": 0}
    samples = []
    process = SimpleNamespace(
        pid=1,
        # The resident size stays the same, because pages of files are dropped as the leak grows.
        memory_info=lambda: SimpleNamespace(rss=3e8, shared=2e8 - 1e7 * used["memory"]),
        num_fds=lambda: 20 + 10 * used["descriptors"],
    )

    def watched():
        if len(samples) < 16:
            samples.append(leak)
            used[leak] = len(samples)
            (tmp_path / "spool").write_bytes(bytes(500_000 * used["disk"]))
            yield "encoder", process, tmp_path

    growth = Growth(watched, every_s=0.001)
    with growth.sampling():
        eventually(lambda: len(samples) == 16)
    assert growth.report() == (leak is None)


def test_a_job_that_asks_to_be_run_again_has_not_ended(tmp_path):
    job = Job(tmp_path, tmp_path / "all.jsonl", Pool(replicas_in(tmp_path)))
    # Each run adds a character to the log. The third one finishes, with failed rows.
    code = "import os; os.write(1, b'.'); raise SystemExit(3 if os.fstat(1).st_size < 3 else 1)"
    job.python = sys.executable, "-c", code
    job.start()
    assert not job.runs_after(PATIENCE_S)
    assert (job.runs_again, job.process.returncode) == (2, 1)


def swapped(lines, _):
    lines[0]["caption"], lines[1]["caption"] = lines[1]["caption"], lines[0]["caption"]


@pytest.mark.parametrize(
    "damage",
    [
        None,
        lambda lines, _: lines.pop(),
        lambda lines, _: lines.append(lines[0]),
        lambda _, errors: errors.pop(),
        lambda lines, errors: errors.append(lines[0]),
        swapped,
    ],
)
def test_a_lost_doubled_or_wrong_line_is_found(tmp_path, monkeypatch, damage):
    videos = Videos(tmp_path, rows=40)
    videos.folder.mkdir()
    errors = [{"id": number} for number in videos.bad_ids]
    lines = [
        {"id": number, "caption": str(number), "timestamps_s": [0], "timings": {"tower_s": 1}}
        for number in set(range(40)) - videos.bad_ids
    ]

    def write(path, lines):
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))

    write(tmp_path / "calm-40/captions.jsonl", lines)
    monkeypatch.setattr(Job, "start", lambda _: None)
    monkeypatch.setattr(Job, "process", SimpleNamespace(wait=lambda: 0), raising=False)
    if damage:
        damage(lines, errors)
    run = FaultyRun(tmp_path, videos, Pool(replicas_in(tmp_path)))
    write(run.job.output, lines)
    write(run.job.output.with_suffix(".errors.jsonl"), errors)
    assert run.report_lines() == (damage is None)
