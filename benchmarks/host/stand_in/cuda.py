"""Replaces torch.cuda and Triton's driver with those of one H100 that computes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from benchmarks.host.stand_in import tensors
from benchmarks.host.stand_in.device import DEVICE

_TOTAL_BYTES, _RESERVED_BYTES = 80 << 30, 17 << 30
_H100 = SimpleNamespace(
    name="stand-in for an H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=_TOTAL_BYTES,
    shared_memory_per_block_optin=227 << 10,
)


def _returning(value: object) -> Any:
    return lambda *_, **__: value


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._done_at = 0.0

    def record(self, stream: object = None) -> None:
        self._done_at = DEVICE.free_at

    def query(self) -> bool:
        return DEVICE.now() >= self._done_at

    def synchronize(self) -> None:
        DEVICE.wait(self._done_at)

    wait = _returning(None)


class Stream(nullcontext):
    cuda_stream, device = 0, tensors.CUDA

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return DEVICE.now() >= DEVICE.free_at

    def synchronize(self) -> None:
        DEVICE.wait()

    # There is one queue, so the device already does its work in order.
    wait_stream = wait_event = _returning(None)


class CUDAGraph:
    def capture_begin(self, *_: Any, **__: Any) -> None:
        self._first = len(DEVICE.launches)

    def capture_end(self) -> None:
        self._kernels = sum(kernels for _, kernels in DEVICE.launches[self._first :])
        del DEVICE.launches[self._first :]

    def replay(self) -> None:
        tensors.launch(self._kernels)

    pool = _returning(None)


@contextmanager
def _capturing(graph: CUDAGraph, *_: Any, **__: Any) -> Iterator[None]:
    graph.capture_begin()
    yield
    graph.capture_end()


class _CompiledKernel:
    """Triton binds and specializes the arguments as usual, and then launches this."""

    function = packed_metadata = None
    launch_metadata = _returning(None)

    def run(self, *_: Any) -> None:
        tensors.launch()


def _compile(kernel: triton.JITFunction, key: str, signature: Any, device: int, *_: Any) -> Any:
    return kernel.device_caches[device][0].setdefault(key, _CompiledKernel())


def install() -> None:
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": _H100.name,
        "get_device_capability": (_H100.major, _H100.minor),
        "get_device_properties": _H100,
        "mem_get_info": (_TOTAL_BYTES - _RESERVED_BYTES, _TOTAL_BYTES),
        "memory_reserved": _RESERVED_BYTES,
        "max_memory_reserved": _RESERVED_BYTES,
        "current_stream": Stream(),
        "default_stream": Stream(),
        "device": nullcontext(),
        "stream": nullcontext(),
        "set_device": None,
        "empty_cache": None,
        "graph_pool_handle": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _returning(answer))
    torch.backends.cuda.is_flash_attention_available = _returning(True)
    torch.cuda.Event, torch.cuda.Stream = Event, Stream
    torch.cuda.CUDAGraph, torch.cuda.graph = CUDAGraph, _capturing
    torch.cuda.synchronize = lambda device=None: DEVICE.wait()

    target = GPUTarget("cuda", 10 * _H100.major + _H100.minor, 32)
    driver.set_active(
        SimpleNamespace(
            get_current_target=_returning(target),
            get_current_device=_returning(0),
            get_current_stream=_returning(0),
        )
    )
    triton.JITFunction._do_compile = _compile
