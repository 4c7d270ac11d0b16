"""Cards that are not here: Triton compiles for them, and nothing is launched."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from tandem_compute.gpu.card import Card


@dataclass(frozen=True)
class Model:
    capability: int
    processors: int
    shared_bytes: int  # The most that one program can have.


T4 = Model(75, 40, 64 << 10)
A100 = Model(80, 108, 163 << 10)
H100 = Model(90, 132, 227 << 10)
# These get the A100's tiles, and have less room for them.
A10_AND_L4_SHARED_BYTES = 99 << 10


@dataclass(frozen=True)
class _Driver:
    """All that Triton asks of a driver before it launches."""

    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps compiled kernels by device.

    def get_current_stream(self, device):
        return 0


@contextmanager
def compiling_for(model):
    """Ops made within it take tensors on the meta device. It yields their launches' kernels."""
    compiled = []

    def launch(card, kernel, grid, *arguments, **constants):
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:])
        compiled.append(kernel.warmup(*arguments, grid=grid, **constants))

    card = Card(torch.device("meta"), model.capability, model.processors)
    with (
        mock.patch.object(driver, "_active", _Driver(model.capability)),
        mock.patch.object(Card, "of", return_value=card),
        mock.patch.object(Card, "launch", launch),
        without_pinning_or_graphs(),
    ):
        yield compiled


@contextmanager
def without_pinning_or_graphs():
    zeros = torch.zeros
    with (
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        mock.patch("torch.zeros", lambda *shape, pin_memory=False, **how: zeros(*shape, **how)),
        mock.patch("tandem_compute.gpu.ops.CudaCapture", lambda device: lambda step: step),
    ):
        yield
