"""Takes pixels to a tower's device, and its rows back."""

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

_PIXELS_PER_GPU_CALL = 16384 * 14 * 14  # So many patches, or fewer of the larger ones.
# Without cuDNN's, which stops to plan for each new number of patches.
_GPU_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

log = logging.getLogger(__name__)


class Runner:
    """On the CPU, where one unit a call is as quick as several, and keeps its bits."""

    pixels_per_call = 0

    def __init__(self, tower: Tower, dtype: torch.dtype) -> None:
        self._tower, self._dtype = tower, dtype

    def units_per_call(self, size: Size) -> int:
        return max(1, self.pixels_per_call // (size[0] * size[1]))

    def __call__(self, units: Sequence[Pixels]) -> Tensor:
        """[units, rows, planes, width] on the host, for units of one shape."""
        return self._tower(torch.from_numpy(np.stack(units))).to(self._dtype)


class GPURunner(Runner):
    def __init__(
        self, tower: Tower, dtype: torch.dtype, devices: Devices, *, deterministic: bool
    ) -> None:
        super().__init__(tower, dtype)
        self._devices = devices
        self.pixels_per_call = 0 if deterministic else _PIXELS_PER_GPU_CALL
        torch.backends.cudnn.allow_tf32 = False  # Or a float32 convolution keeps only 10 bits.

    def __call__(self, units: Sequence[Pixels]) -> Tensor:
        first = self._devices[0]
        # A thread starts on GPU 0, and pinning would take memory there.
        with torch.cuda.device(first), sdpa_kernel(_GPU_ATTENTION), self._ending_if_lost():
            # torch keeps pinned blocks for the next call, and frees none that a copy is using.
            staged = torch.empty(len(units), *units[0].shape, dtype=torch.uint8, pin_memory=True)
            np.stack(units, out=staged.numpy())
            rows = self._tower(staged.to(first, non_blocking=True))
            return torch.empty(rows.shape, dtype=self._dtype, pin_memory=True).copy_(rows)

    @contextmanager
    def _ending_if_lost(self) -> Iterator[None]:
        """After some faults CUDA refuses all further work, and only a new process can go on."""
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
