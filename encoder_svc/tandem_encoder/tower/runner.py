"""Copies pixels to the tower's device, runs the tower, and copies its output back."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tandem_compute.devices import check_usable
from tandem_encoder.families.common.base import Devices, Tower
from tandem_encoder.media.preprocessing import Pixels
from tandem_encoder.media.types import Size

_PIXELS_PER_GPU_CALL = 16384 * 14 * 14  # 16,384 patches of 14x14 pixels.
# cuDNN attention is left out, because it pauses to build a plan for each new number of patches.
_GPU_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

log = logging.getLogger(__name__)


class Runner:
    """Runs on the CPU, one unit a call. Batching is no faster there, and would change the bits."""

    pixels_per_call = 0

    def __init__(self, tower: Tower, dtype: torch.dtype) -> None:
        self._tower, self._dtype = tower, dtype

    def units_per_call(self, size: Size) -> int:
        return max(1, self.pixels_per_call // (size[0] * size[1]))

    def __call__(self, units: Sequence[Pixels]) -> Tensor:
        """Takes units of one shape. Returns [units, rows, planes, width] in host memory."""
        return self._tower(torch.from_numpy(np.stack(units))).to(self._dtype)


class GPURunner(Runner):
    def __init__(
        self, tower: Tower, dtype: torch.dtype, devices: Devices, *, deterministic: bool
    ) -> None:
        super().__init__(tower, dtype)
        self._devices = devices
        self.pixels_per_call = 0 if deterministic else _PIXELS_PER_GPU_CALL
        torch.backends.cudnn.allow_tf32 = False  # TF32 keeps only 10 bits of a float32.

    def __call__(self, units: Sequence[Pixels]) -> Tensor:
        first = self._devices[0]
        # A thread's default device is GPU 0, and pinning memory would allocate on that GPU.
        with torch.cuda.device(first), sdpa_kernel(_GPU_ATTENTION), self._exit_if_gpu_lost():
            # torch reuses pinned blocks between calls, and never frees one during a copy.
            staged = torch.empty(len(units), *units[0].shape, dtype=torch.uint8, pin_memory=True)
            np.stack(units, out=staged.numpy())
            rows = self._tower(staged.to(first, non_blocking=True))
            return torch.empty(rows.shape, dtype=self._dtype, pin_memory=True).copy_(rows)

    @contextmanager
    def _exit_if_gpu_lost(self) -> Iterator[None]:
        """After some errors CUDA refuses all further work, and only a new process can recover."""
        try:
            yield
        except RuntimeError:
            try:
                for device in self._devices:
                    check_usable(device)
            except RuntimeError:
                log.critical("The GPU cannot be used any more, so the encoder exits", exc_info=True)
                os._exit(1)
            raise
