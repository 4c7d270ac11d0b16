"""The tower's check notices a fault. torch's ops stand in for the fused kernels here."""

import json
from dataclasses import asdict

import pytest

from benchmarks.gpu_report import plan, sizes
from benchmarks.gpu_report.job import Run
from benchmarks.gpu_report.models import checkpoints, shapes
from benchmarks.gpu_report.stages import tower
from tandem_compute import cpu
from tandem_compute.reference import ReferenceOps
from tandem_encoder.families.common import modules
from tandem_encoder.families.dynamic_resolution.patches import Patches


@pytest.mark.parametrize("mixes_pictures", [False, True])
def test_attention_across_pictures_fails_the_check(tmp_path, monkeypatch, mixes_pictures):
    checkpoints.write(shapes.small(plan.DENSE), tmp_path / "checkpoints" / plan.DENSE)
    (tmp_path / "sizes.json").write_text(json.dumps(asdict(sizes.DRY_RUN)))
    monkeypatch.setattr(tower, "FusedOps", ReferenceOps)
    monkeypatch.setattr(cpu, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(modules, "cpu_has", lambda flag: True)  # Keeps bfloat16 activations.
    if mixes_pictures:
        monkeypatch.setattr(Patches, "whole_pictures", property(lambda p: ((1, sum(p.counts)),)))
    options = plan.Options(tmp_path, [], True, False)
    tower.main(Run(plan.Job("tower", plan.DENSE, 0), options, tmp_path))
    check = json.loads((tmp_path / "results").read_text().splitlines()[-1])["checks"]
    assert check["passed"] != mixes_pictures
