"""The comparison names a faulty kernel, and no other. torch's ops stand in for Triton's here."""

import json
from dataclasses import asdict

import pytest
import torch

from benchmarks.gpu_report import plan, sizes
from benchmarks.gpu_report.job import Run
from benchmarks.gpu_report.models import checkpoints, shapes
from benchmarks.gpu_report.stages.kernels import ComparedOps, _compare
from tandem_compute.reference import ReferenceOps


class TorchOps(ReferenceOps):
    def add_and_norm(self, x, update, *settings):
        return x + update, self.rms_norm(x + update, *settings)


class NormOffInOneRow(TorchOps):
    def rms_norm(self, x, *settings, **named):
        result = super().rms_norm(x, *settings, **named)
        if len(x) == 4:
            result[-1] *= 1.001
        return result


class AttentionWithOneNan(TorchOps):
    def attention(self, *arguments):
        result = super().attention(*arguments)
        result[0, 0] = torch.nan
        return result


class ExpertsWithoutScale(TorchOps):
    def experts(self, routing, weights):
        return super().experts(type(routing)(routing.bias, routing.chosen, True, 1), weights)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scratch")
    checkpoints.write(shapes.small(plan.EXPERTS), folder / "checkpoints" / plan.EXPERTS)
    (folder / "sizes.json").write_text(json.dumps(asdict(sizes.DRY_RUN)))
    return folder


@pytest.mark.parametrize(
    ("ops", "blamed"),
    [
        (TorchOps, []),
        (NormOffInOneRow, ["RMS"]),
        (AttentionWithOneNan, ["Attention,", "Attention,"]),
        (ExpertsWithoutScale, ["2"]),
    ],
)
def test_only_the_faulty_op_is_blamed(scratch, tmp_path, ops, blamed):
    run = Run(
        plan.Job("kernels", plan.EXPERTS, 0), plan.Options(scratch, [], True, False), tmp_path
    )
    compared = ComparedOps(ops(), torch.bfloat16)
    with torch.inference_mode():
        _compare(run, "default", compared)
    faulty = [name for name, errors in compared.errors.items() if not errors.are_tolerable]
    assert [name.split()[0] for name in faulty] == blamed
    check = json.loads((tmp_path / "results").read_text().splitlines()[-1])["checks"]
    assert check["passed"] == (not blamed)
    assert all(name in check["detail"] for name in faulty)


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1.001, False)])
def test_a_16_bit_norm_may_differ_only_by_its_rounding(factor, passes):
    class RoundedNorm(TorchOps):
        def rms_norm(self, *arguments):
            return (super().rms_norm(*arguments) * factor).bfloat16()

    compared = ComparedOps(RoundedNorm(), torch.bfloat16)
    compared.rms_norm(torch.linspace(1, 2, 512)[None], torch.ones(512), 1e-6)
    assert compared.errors["RMS norm of 512"].are_tolerable == passes
