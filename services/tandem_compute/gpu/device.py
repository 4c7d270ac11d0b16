"""The GPU that kernels are launched on, and the properties that decide their tile sizes."""

import logging
from dataclasses import dataclass
from typing import Any, Self

import torch
import triton

from tandem_compute.gpu import LATE_COMPILATION
from tandem_core.errors import StartupError

INTERPRETED: bool = triton.knobs.runtime.interpret

_TURING, _AMPERE = 75, 80

log = logging.getLogger(__name__)

if INTERPRETED:
    from tandem_compute.gpu import interpreter

    interpreter.adapt()


@dataclass(frozen=True, slots=True)
class Gpu:
    device: torch.device
    capability: int  # 80 for sm_80.
    sm_count: int

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            if not INTERPRETED:
                raise StartupError(
                    "The Triton kernels need a GPU. To run them slowly on a CPU, set "
                    "TRITON_INTERPRET=1."
                )
            return cls(device, _AMPERE, sm_count=2)
        index = torch.cuda.current_device() if device.index is None else device.index
        properties = torch.cuda.get_device_properties(index)
        capability = 10 * properties.major + properties.minor
        return cls(torch.device("cuda", index), capability, properties.multi_processor_count)

    def require(self, dtype: torch.dtype) -> None:
        if self.capability < _TURING:
            raise StartupError(
                f"{self.device} is sm_{self.capability}, and the kernels need sm_{_TURING} (a T4) "
                "or later. Use --device cpu."
            )
        if dtype == torch.bfloat16 and self.capability < _AMPERE:
            raise StartupError(
                f"{self.device} is sm_{self.capability}, which has no bfloat16. "
                "Use --dtype float16."
            )

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Whether Triton uses tensor cores. On a T4 it does not, though cuBLAS does."""
        return self.capability >= _AMPERE and dtype != torch.float32

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        # Triton launches on the calling thread's current device, and not on the tensors' device.
        if self.device.type == "cuda" and torch.cuda.current_device() != self.device.index:
            torch.cuda.set_device(self.device)
        kernel[grid](*arguments, **constants)


def warn_of_compilations() -> None:
    """Logs every later Triton compilation. One takes seconds, and stalls all running requests."""

    def warn(*, fn: Any, **_: Any) -> None:
        log.warning("%s: %s", LATE_COMPILATION, fn.name)

    triton.knobs.runtime.jit_cache_hook = warn


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def next_power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
