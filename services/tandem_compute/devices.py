"""Chooses a tier's devices, its dtype, and the ops that run on those devices."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tandem_compute import cpu
from tandem_compute.native.panels import Precision
from tandem_compute.ops import Ops
from tandem_core.errors import StartupError

_MIN_CAPABILITY, _MIN_BF16_CAPABILITY = (7, 5), (8, 0)

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Hardware:
    devices: tuple[torch.device, ...]  # The CPU, or one or more GPUs.
    dtype: str
    quantization: str | None = None

    @classmethod
    def choose(
        cls, device: str, dtype: str, quantization: str | None = None, *, gpu_count: int = 1
    ) -> Self:
        """Resolves the flags. A `device` of "auto" or "cuda" takes the first `gpu_count` GPUs."""
        if device == "cpu" or (device == "auto" and not _has_usable_gpu()):
            if quantization and dtype not in ("auto", "bfloat16"):
                raise StartupError(
                    f"--quantization {quantization} does not go with --dtype {dtype}. "
                    "Leave one of them out."
                )
            dtype = "bfloat16" if dtype == "auto" else dtype
            return cls((torch.device("cpu"),), dtype, quantization)
        if quantization:
            raise StartupError(
                f"--quantization {quantization} runs on CPUs alone. Add --device cpu, or serve a "
                "quantised checkpoint without it."
            )
        if device in ("auto", "cuda"):
            devices = tuple(torch.device("cuda", index) for index in range(gpu_count))
        else:
            devices = tuple(torch.device(name) for name in device.split(","))
        _check_visible(device, devices)
        if dtype == "auto":
            # Look at all GPUs of the machine, so that tiers on different GPUs choose one dtype.
            has_bf16 = all(_has_bf16(index) for index in range(torch.cuda.device_count()))
            return cls(devices, "bfloat16" if has_bf16 else "float16")
        for gpu in devices:
            if dtype == "bfloat16" and not _has_bf16(gpu):
                raise StartupError(
                    f"The {torch.cuda.get_device_name(gpu)} has no bfloat16. "
                    "Use --dtype float16 on all tiers."
                )
        return cls(devices, dtype)

    @property
    def is_gpu(self) -> bool:
        return self.devices[0].type == "cuda"

    def ops(
        self,
        kernels: str,
        threads: int | None,
        *,
        deterministic: bool,
        flash_prefill: bool = False,
        max_triton_rows: int | None = None,
        uses_graphs: bool = True,
    ) -> Ops:
        """The decoder's ops, on the first device."""
        uses_triton = self.is_gpu or kernels == "triton"
        if not uses_triton and (flash_prefill or max_triton_rows is not None):
            raise StartupError("--flash-prefill and --max-triton-rows need a GPU. Leave them out.")
        if self.quantization:
            # Quantize only the weights. Decoding is memory-bound, so int8 activations would lose
            # accuracy and gain no speed.
            return cpu.choose_ops(kernels, threads, self.dtype, Precision.INT8_WEIGHTS)
        if not uses_triton:
            return cpu.choose_ops(kernels, threads, self.dtype, for_decoder=True)
        if kernels not in ("auto", "triton"):
            raise StartupError(f"--kernels {kernels} runs on CPUs alone. Add --device cpu.")
        try:
            from triton import knobs

            from tandem_compute.gpu.ops import TritonOps
        except ImportError as error:
            raise StartupError(f"The GPU kernels need the triton package: {error}") from error
        torch.set_num_threads(threads or cpu.default_threads())
        device = self.devices[0]
        if self.is_gpu:
            set_current_device(device)
            log.info("Using Triton kernels on %s, a %s", device, torch.cuda.get_device_name(device))
        elif not knobs.runtime.interpret:
            raise StartupError("--kernels triton needs a GPU, or else TRITON_INTERPRET=1.")
        return TritonOps(
            device,
            getattr(torch, self.dtype),
            deterministic=deterministic,
            flash_prefill=flash_prefill,
            max_triton_rows=max_triton_rows,
            uses_graphs=uses_graphs,
        )


def to_device_async(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a host tensor to the device. It uses pinned memory, so the host does not wait."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def record_event(device: torch.device) -> Callable[[], None]:
    """Returns a function that waits for the work launched so far, and not for any later work."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)  # Otherwise the wait would spin.
    event.record()
    return event.synchronize


def set_current_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def check_usable(device: torch.device) -> None:
    """Raises if the GPU has had a sticky CUDA error, from which its context cannot recover."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _has_usable_gpu() -> bool:
    if not torch.cuda.is_available():
        return False
    if torch.cuda.get_device_capability(0) < _MIN_CAPABILITY:
        log.warning("Using the CPU, as the %s is older than a T4", torch.cuda.get_device_name(0))
        return False
    return True


def _has_bf16(gpu: torch.device | int) -> bool:
    return torch.cuda.get_device_capability(gpu) >= _MIN_BF16_CAPABILITY


def _check_visible(flag: str, devices: tuple[torch.device, ...]) -> None:
    visible, needed = torch.cuda.device_count(), 1 + max(device.index for device in devices)
    if needed > visible:
        cause = (
            f"only {visible} can be seen. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
            if torch.backends.cuda.is_built()
            else f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
        )
        raise StartupError(f"--device {flag} needs {needed} GPU(s) here, but {cause}.")
