"""The profile's wall times, on a simulated GPU and clock."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu_report import sizes
from benchmarks.gpu_report.measuring import timing
from benchmarks.gpu_report.stages import profile


class SimulatedEngine:
    """Each step launches its work, and then waits for the work of the step before."""

    def __init__(self, host_s, gpu_s):
        self.host_s, self.gpu_s, self.now, self.gpu_free_at = host_s, gpu_s, 0, 0

    def step(self):
        torch.ones(1)  # The profiler must see a kernel.
        self.now += self.host_s
        self.synchronize()
        self.gpu_free_at = self.now + self.gpu_s

    def synchronize(self, run=None):
        self.now = max(self.now, self.gpu_free_at)


@pytest.mark.parametrize(("host_s", "gpu_s"), [(2, 5), (5, 2)])
def test_an_overlapped_step_takes_as_long_as_the_slower_of_host_and_gpu(monkeypatch, host_s, gpu_s):
    engine, rows = SimulatedEngine(host_s, gpu_s), []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: engine.now))
    monkeypatch.setattr(timing, "synchronize", engine.synchronize)
    run = SimpleNamespace(
        sizes=sizes.DRY_RUN, is_dry_run=True, timed_row=lambda *row: rows.append(row[-1])
    )
    profile._profile(run, "Decode", engine.step, overlaps=True)
    assert rows[0]["Whole, ms"] == 5000
