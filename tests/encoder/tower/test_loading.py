"""Starting a tower. The CPU stands in for GPUs, with torch.cuda patched out."""

import contextlib
import logging
import os
from unittest import mock

import pytest
import torch
from torch.utils._device import _device_constructors

from tandem_compute import capacity
from tandem_compute.devices import Hardware
from tandem_compute.loading.weights import Weights
from tandem_compute.reference import ReferenceOps
from tandem_core.contract import GB
from tandem_core.errors import StartupError
from tandem_encoder.families.common.modules import FusedOps
from tandem_encoder.families.registry import family_of
from tandem_encoder.tower import loading, runner
from tests.encoder.towers import all_rows, load, mixed_units

CPU = torch.device("cpu")


class FakeGPUs(Hardware):
    is_gpu = True


@pytest.fixture
def gpus(monkeypatch):
    # torch caches the functions that `with torch.device` applies to. It must not see a mock first,
    # or later tests would build real models in place of meta ones.
    _device_constructors()
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    for name in ("Stream", "Event", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(capacity, "gpu_bytes_left", lambda *_: 2 * GB)
    return FakeGPUs((CPU, CPU), "float32")


def started(checkpoint, hardware, deterministic=False):
    weights, family = Weights(checkpoint, hardware.dtype), family_of(checkpoint)
    return loading.load_tower(
        family, weights, hardware, ReferenceOps(), cache_bytes=GB // 4, deterministic=deterministic
    )


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "yi"])
def test_the_gpu_path_warms_up_and_gives_the_same_rows(written, gpus, monkeypatch, name):
    monkeypatch.setattr(runner, "_PIXELS_PER_GPU_CALL", 2 * 224**2)
    checkpoint = written(name)
    units, on_gpus = mixed_units(checkpoint), started(checkpoint, gpus)
    assert torch.equal(all_rows(on_gpus, units), all_rows(load(checkpoint, "torch"), units))
    assert on_gpus.units_per_call((224, 224)) == 2 and on_gpus.units_per_call((448, 448)) == 1
    assert started(checkpoint, gpus, deterministic=True).units_per_call((28, 28)) == 1


@pytest.mark.parametrize(
    ("kernels", "may_fuse", "has_triton", "kind"),
    [
        ("auto", True, True, FusedOps),
        ("auto", False, True, ReferenceOps),
        ("auto", True, False, ReferenceOps),
        ("torch", True, True, ReferenceOps),
    ],
)
def test_a_gpu_gets_fused_kernels_by_default(
    gpus, monkeypatch, kernels, may_fuse, has_triton, kind
):
    monkeypatch.setattr(loading, "find_spec", lambda _: has_triton)
    assert type(loading.choose_ops(gpus, kernels, None, may_fuse=may_fuse)) is kind


def test_a_tower_that_cannot_fit_is_refused_before_a_tensor_is_read(written, gpus, monkeypatch):
    monkeypatch.delattr(Weights, "_plain")  # The dry run has its own.
    monkeypatch.setattr(capacity, "machine_bytes", lambda: GB)
    monkeypatch.setattr(capacity, "gpu_bytes_left", lambda *_: GB)
    with pytest.raises(StartupError, match=r"machine has 1\.00 GB.*--encoder-devices"):
        started(written("qwen2_vl"), Hardware((CPU,), "float32"))
    with pytest.raises(StartupError, match=r"1\.00 GB are free.*--device cuda:0,cuda:1"):
        started(written("qwen2_vl"), gpus)


def test_the_plan_gives_the_size_of_the_weights_as_they_are_kept(written, monkeypatch, caplog):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    weights = Weights(written("qwen2_vl"), "bfloat16")
    parameters = sum(t.mapped().numel() for n, t in weights.stored.items() if "visual" in n)
    with caplog.at_level(logging.INFO):
        started(written("qwen2_vl"), Hardware((CPU,), "bfloat16"))
    assert caplog.records[-1].args[0] * GB == pytest.approx(2 * parameters)


def test_the_encoder_ends_after_a_gpu_fault_only_if_the_gpu_stays_broken(gpus, monkeypatch):
    def fault(*_):
        raise RuntimeError("CUDA error")

    exits = []
    monkeypatch.setattr(os, "_exit", exits.append)
    faulty = runner.GPURunner(fault, torch.float32, gpus.devices, deterministic=False)
    for expected in ([], [1]):
        with pytest.raises(RuntimeError, match="CUDA error"):
            faulty([torch.zeros(1, 2, 2, 3, dtype=torch.uint8).numpy()])
        assert exits == expected
        monkeypatch.setattr(runner, "check_usable", fault)
