"""One job's hang or crash hides no other result. The jobs here are small programs of our own."""

import json
import math
import os
import sys
import time
from dataclasses import replace

import psutil
import pytest

from benchmarks.gpu_report import plan
from benchmarks.gpu_report.report import MISSED, Report
from benchmarks.gpu_report.scheduler import Scheduler
from tests.support.tiers.cluster import eventually

START = """
import json, os, subprocess, sys, time
from pathlib import Path
from benchmarks.gpu_report import job
from benchmarks.gpu_report import plan
own, options, files = json.loads(sys.argv[1])
run = job.Run(plan.Job(**own), plan.Options(**options), Path(files))
"""
PASSES = "run.check('It works', True)"
# The child starts a new session, as a tier does.
HANGS = """
child = subprocess.Popen(["sleep", "900"], start_new_session=True)
run.check("It began", True, str(child.pid))
def stuck_in_a_kernel():
    run.check("It is about to hang", True)
    time.sleep(900)
stuck_in_a_kernel()
"""


class Scripted(Scheduler):
    """Each job's `program` is the key of its code."""

    def __init__(self, folder, programs, jobs, *, is_dry_run=False):
        self.report = Report(folder, jobs, is_dry_run=is_dry_run)
        super().__init__(self.report, plan.Options(str(folder), [], is_dry_run, False))
        self._folder, self._programs, self.started = folder, programs, []

    def _command(self, job):
        return [sys.executable, "-c", START + self._programs[job.program]]

    def _start(self, job, until):
        self.started.append(super()._start(job, until))
        return self.started[-1]

    def saved(self):
        return json.loads((self._folder / "report.json").read_text())["jobs"]


def job(program, stage="serve", **settings):
    return plan.Job(stage, settings.pop("model", None), 900, program=program, **settings)


def test_a_hung_job_is_ended_with_its_children_and_keeps_its_results_and_stack(tmp_path):
    hung = job("hangs")
    scheduler = Scripted(tmp_path, {"hangs": HANGS}, [hung])
    process = scheduler._start(hung, math.inf)
    eventually(lambda: process.poll() and len(scheduler.saved()[hung.name]["checks"]) == 2)
    assert scheduler.saved()[hung.name]["outcome"] == "running"
    child = psutil.Process(int(scheduler.saved()[hung.name]["checks"][0]["detail"]))

    process.job = replace(process.job, deadline_s=0)
    assert not process.poll()
    assert scheduler.saved()[hung.name]["outcome"] == "FAILED"
    assert "passed its deadline" in scheduler.saved()[hung.name]["reason"]
    assert "in stuck_in_a_kernel" in (tmp_path / "report.log").read_text()
    eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_each_kind_of_failure_fails_its_own_job_alone(tmp_path):
    programs = {
        "crashes": f"{PASSES}; print('last words', end=''); os.kill(os.getpid(), 9)",
        "raises": f"with run.part('First'): raise OSError('a | b')\n{PASSES}",
        "silent": "pass",
        "passes": PASSES,
    }
    jobs = [job(name) for name in programs]
    scheduler = Scripted(tmp_path, programs, jobs)
    scheduler.run(jobs, math.inf)
    saved = list(scheduler.saved().values())
    assert [(each["outcome"], each["reason"], len(each["checks"])) for each in saved] == [
        ("FAILED", "Its process ended with signal 9.", 1),
        ("FAILED", "First: OSError: a | b", 2),
        ("FAILED", "It recorded nothing.", 0),
        ("passed", "", 1),
    ]
    assert not scheduler.report.has_passed
    markdown = (tmp_path / "report.md").read_text()
    assert "    last words" in markdown and r"OSError: a \| b |" in markdown


def test_jobs_that_the_time_did_not_reach_fail_the_report(tmp_path):
    jobs = [job("passes")]
    scheduler = Scripted(tmp_path, {"passes": PASSES}, jobs)
    scheduler.run(jobs, until=time.monotonic())
    assert scheduler.saved()["serve:passes"]["outcome"] == "not run"
    assert not (scheduler.started or scheduler.report.has_passed)


def test_a_model_that_the_gpu_cannot_hold_is_skipped_and_said_to_be(tmp_path):
    jobs = [job("passes", model=plan.EXPERTS)]
    scheduler = Scripted(tmp_path, {}, jobs)
    scheduler.gpu_gigabytes = 24
    scheduler.run(jobs, math.inf)
    assert scheduler.saved()["serve:passes"]["reason"] == "It needs a GPU with 40 GB."
    assert scheduler.report.has_passed


@pytest.mark.parametrize(
    ("stage", "gigabytes", "most_at_once"), [("serve", 30, 2), ("serve", 99, 1), ("speed", 0, 1)]
)
def test_jobs_share_the_gpu_while_they_fit_unless_they_are_timed(
    tmp_path, monkeypatch, stage, gigabytes, most_at_once
):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    jobs, counts = [job(name, stage, gigabytes=gigabytes) for name in "abc"], []

    class Counting(Scripted):
        def _start(self, job, until):
            process = super()._start(job, until)
            counts.append(sum(each["outcome"] == "running" for each in self.saved().values()))
            return process

    scheduler = Counting(tmp_path, dict.fromkeys("abc", PASSES), jobs)
    scheduler.gpu_gigabytes = 80
    scheduler.run(jobs, math.inf)
    assert (len(counts), max(counts)) == (3, most_at_once)


def test_two_jobs_fill_one_row_and_a_missed_goal_is_named(tmp_path):
    programs = {
        "ours": f"run.timed_row('Work', 'Prefill', dict(ours=1234.5, Result={MISSED!r}))",
        "theirs": "run.timed_row('Work', 'Prefill', dict(theirs=0.12345))",
    }
    jobs = [job(name, "speed") for name in programs]
    scheduler = Scripted(tmp_path, programs, jobs)
    scheduler.run(jobs, math.inf)
    assert "| Prefill | 1,234 | MISSED | 0.123 |" in scheduler.report.markdown()
    assert scheduler.report.has_passed and scheduler.report.missed_goals == ["Prefill"]
