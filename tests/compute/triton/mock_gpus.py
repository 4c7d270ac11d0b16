"""Mock GPUs: Triton compiles kernels for them, and launches nothing."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils._device import _device_constructors
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from tandem_compute.gpu.device import Gpu


@dataclass(frozen=True)
class GpuModel:
    capability: int
    sm_count: int
    shared_bytes: int  # The most that one program can have.


T4 = GpuModel(75, 40, 64 << 10)
A100 = GpuModel(80, 108, 163 << 10)
H100 = GpuModel(90, 132, 227 << 10)
# These GPUs use the A100's tiles, but have less shared memory.
A10_AND_L4_SHARED_BYTES = 99 << 10

_NOT_IN_TILING = "INPUTS", "COLUMNS", "OUTPUTS", "FAN", "bias", "residual", "rows", "splits"


def _kind(value):
    return value.dtype if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class _Driver:
    """All that Triton asks of a driver before it launches."""

    capability: int
    device: object  # Triton keeps compiled kernels by device.

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return 0


@contextmanager
def compiling_for(model, *, each_tiling_once=False, reuses_kernels=True):
    """Ops made in this context take meta tensors. It yields the list of compiled kernels.

    `each_tiling_once` skips a matmul that differs from an earlier one only in its layer's widths
    and its epilogue, because those do not change its tiles.
    """
    compiled, tilings = [], set()

    def launch(gpu, kernel, grid, *arguments, **constants):
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:])
        named = dict(zip(kernel.arg_names, arguments, strict=False)) | constants
        tiling = kernel.__name__, *(_kind(x) for n, x in named.items() if n not in _NOT_IN_TILING)
        if not (each_tiling_once and "COLUMNS" in named and tiling in tilings):
            compiled.append(kernel.warmup(*arguments, grid=grid, **constants))
        tilings.add(tiling)

    gpu = Gpu(torch.device("meta"), model.capability, model.sm_count)
    device = model.capability if reuses_kernels else object()
    with (
        mock.patch.object(driver, "_active", _Driver(model.capability, device)),
        mock.patch.object(Gpu, "of", return_value=gpu),
        mock.patch.object(Gpu, "launch", launch),
        without_pinning_or_graphs(),
    ):
        yield compiled


@contextmanager
def recording_variants(model):
    """Like `compiling_for`, but it only records the variants that Triton would compile."""
    variants = set()

    def note(*, fn, key, **_):
        variants.add((fn.name, key))
        return True  # Triton takes this to mean that it need not compile.

    with (
        mock.patch.object(knobs.runtime, "jit_cache_hook", note),
        compiling_for(model, reuses_kernels=False),
    ):
        yield variants


@contextmanager
def without_pinning_or_graphs():
    # torch caches the functions that `with torch.device` applies to. It must not see a mock first,
    # or later tests would build real models in place of meta ones.
    _device_constructors()
    empty = torch.empty
    with (
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        mock.patch("torch.empty", lambda *shape, pin_memory=False, **how: empty(*shape, **how)),
        mock.patch("tandem_compute.gpu.ops.CudaCapture", lambda device: lambda step: step),
    ):
        yield
