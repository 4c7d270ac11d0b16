"""Copies pixels to the tower's device, runs the tower, and copies its output back."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tandem_compute.devices import check_usable
from tandem_encoder.families.common.base import Devices, Tower
from tandem_encoder.families.common.chain import Chain
from tandem_encoder.media.preprocessing import Pixels
from tandem_encoder.media.types import Size

_PIXELS_PER_GPU_CALL = 16384 * 14 * 14  # 16,384 patches of 14x14 pixels.
# cuDNN attention is left out, because it pauses to build a plan for each new number of patches.
_GPU_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Forward = Callable[[list[Tensor]], Iterable[Tensor]]

log = logging.getLogger(__name__)


class Runner:
    """Runs on the CPU, one unit a call. Batching is no faster there, and would change the bits."""

    pixels_per_call = 0
    concurrent_calls = 1

    def __init__(self, tower: Tower, dtype: torch.dtype) -> None:
        self._tower, self._dtype = tower, dtype

    def units_per_call(self, size: Size) -> int:
        return max(1, self.pixels_per_call // (size[0] * size[1]))

    def __call__(self, units: Sequence[Pixels]) -> list[Tensor]:
        """Returns each unit's [rows, planes, width], in host memory."""
        return self._run(self._tower, units)

    def run_chain(self, cells: Pixels, chain: Chain) -> list[Tensor]:
        return self._run(lambda pixels: self._tower.run_chain(pixels[0], chain), [cells])

    def _run(self, forward: Forward, units: Sequence[Pixels]) -> list[Tensor]:
        outputs = forward([torch.from_numpy(unit) for unit in units])
        return [rows.to(self._dtype) for rows in outputs]


class GPURunner(Runner):
    # While the GPU runs one call, a second thread uploads the next one and queues its kernels.
    concurrent_calls = 2

    def __init__(
        self, tower: Tower, dtype: torch.dtype, devices: Devices, *, deterministic: bool
    ) -> None:
        super().__init__(tower, dtype)
        self._devices = devices
        self.pixels_per_call = 0 if deterministic else _PIXELS_PER_GPU_CALL
        self._upload_stream = torch.cuda.Stream(devices[0])
        # Calls queue their kernels in turn, so the GPU holds the activations of only one.
        self._launch_lock = threading.Lock()
        torch.backends.cudnn.allow_tf32 = False  # TF32 keeps only 10 bits of a float32.

    def _run(self, forward: Forward, units: Sequence[Pixels]) -> list[Tensor]:
        # A thread's default device is GPU 0, and pinning memory would allocate on that GPU.
        with torch.cuda.device(self._devices[0]), self._exit_if_gpu_lost():
            pixels, uploaded = self._upload(units)
            with self._launch_lock, sdpa_kernel(_GPU_ATTENTION):
                torch.cuda.current_stream().wait_event(uploaded)
                outputs, downloaded = self._download(forward(pixels))
            downloaded.synchronize()
            return outputs

    def _upload(self, units: Sequence[Pixels]) -> tuple[list[Tensor], torch.cuda.Event]:
        sizes = [unit.size for unit in units]
        # torch reuses pinned blocks between calls, and never frees one during a copy.
        staged = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=True)
        np.concatenate([unit.ravel() for unit in units], out=staged.numpy())
        with torch.cuda.stream(self._upload_stream):
            flat = staged.to(self._devices[0], non_blocking=True)
        # Otherwise the next upload could reuse this memory while the tower still reads it.
        flat.record_stream(torch.cuda.current_stream())
        parts = zip(flat.split(sizes), units, strict=True)
        return [part.view(unit.shape) for part, unit in parts], self._upload_stream.record_event()

    def _download(self, outputs: Iterable[Tensor]) -> tuple[list[Tensor], torch.cuda.Event]:
        pinned = []
        for rows in outputs:
            pinned.append(torch.empty(rows.shape, dtype=self._dtype, pin_memory=True))
            pinned[-1].copy_(rows, non_blocking=True)
        downloaded = torch.cuda.Event(blocking=True)  # The thread then sleeps, and does not spin.
        downloaded.record(torch.cuda.current_stream(rows.device))
        return pinned, downloaded

    @contextmanager
    def _exit_if_gpu_lost(self) -> Iterator[None]:
        """After some errors CUDA refuses all further work, and only a new process can recover."""
        try:
            yield
        except Exception:
            # The check also waits for this call's kernels, which must not run beside a suspect's.
            try:
                for device in self._devices:
                    check_usable(device)
            except RuntimeError:
                log.critical("The GPU cannot be used any more, so the encoder exits", exc_info=True)
                os._exit(1)
            raise
