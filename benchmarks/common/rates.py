"""Measures this machine's memory bandwidth and matmul rate on all cores, by several methods."""

import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tandem_compute.cpu import choose_ops
from tandem_compute.native.memory import Arena
from tandem_compute.ops import Ops

BUFFER_BYTES = 1 << 30  # Much larger than any CPU cache.
KEPT_METHODS = 3
WEIGHT_BYTES = 1.5  # The decoder's kernels keep a 16-bit weight in 12 bits.

Shape = tuple[int, int, int]  # Rows, inputs, outputs.
Call = Callable[[], object]
# A name, a function that prepares a call from x and a weight, and their dtype.
Matmul = tuple[str, Callable[[Tensor, Tensor], Call], torch.dtype]


class Method(NamedTuple):
    amount: float  # Bytes or FLOPs, in all parts together.
    parts: Sequence[Call]

    def rate(self, tries: int) -> float:
        """Uses each part's fastest try, because other processes can only slow a try down."""
        return self.amount / sum(min(_seconds(part) for _ in range(tries)) for part in self.parts)


class Meter:
    """Tries every method once, and keeps the fastest few to measure again."""

    def __init__(self, methods: dict[str, Method]) -> None:
        self.first_rates = {name: method.rate(tries=2) for name, method in methods.items()}
        ranked = sorted(methods, key=self.first_rates.__getitem__, reverse=True)[:KEPT_METHODS]
        cutoff = self.first_rates[ranked[0]] / 2
        self._kept = {name: methods[name] for name in ranked if self.first_rates[name] > cutoff}

    def best(self) -> tuple[float, str]:
        return max((method.rate(tries=5), name) for name, method in self._kept.items())


def meters(shapes: Sequence[Shape]) -> tuple[Meter, Meter]:
    """Meters for bytes/s, and for FLOP/s at `shapes`. Tandem's own kernels compete in both."""
    ops = choose_ops("auto", None)
    ours = f"Tandem's {ops.name}", partial(_tandem_matmul, ops), torch.bfloat16
    return bandwidth_meter(), Meter(_matmul_methods([*_library_matmuls(), ours], shapes))


def bandwidth_meter() -> Meter:
    return Meter(_read_methods())


def _read_methods() -> dict[str, Method]:
    threads, read = torch.get_num_threads(), _compiled_reader()
    pool = ThreadPoolExecutor(threads)

    def in_c(buffer: Tensor, streams: int, ahead: int) -> None:
        chunks = buffer.chunk(threads)
        list(pool.map(lambda s: read(s.data_ptr(), s.nbytes, streams, ahead), chunks))

    count, calls = BUFFER_BYTES // 4, {}
    for pages, buffer in (("usual", torch.empty(count)), ("huge", Arena().take(count))):
        # Unwritten pages all map to one zero page.
        buffer.view(-1, 1 << 20).copy_(torch.rand(1 << 20))
        calls[f"torch.sum, {pages} pages"] = buffer.sum
        # Odd counts, because streams that are a power of two apart compete for cache sets.
        for streams, ahead in product((1, 3, 7), (0, 1024)):
            prefetched = ", prefetched" if ahead else ""
            name = f"C, {streams} stream(s){prefetched}, {pages} pages"
            calls[name] = partial(in_c, buffer, streams, ahead)
    methods = {name: Method(BUFFER_BYTES, [call]) for name, call in calls.items()}
    ops = choose_ops("auto", None, for_decoder=True)
    if ops.name.startswith("avx"):  # The other kernels keep weights in 16 bits.
        weight = torch.rand(1024).bfloat16().expand(BUFFER_BYTES // 2048, -1)
        multiply = partial(ops.linear(weight), torch.rand(1, 1024))
        methods["Tandem's product with one row"] = Method(WEIGHT_BYTES * weight.numel(), [multiply])
    return methods


def _compiled_reader() -> Callable[..., int]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("read_memory.c"), Path(folder, "read.so")
        compiler = os.environ.get("CC", "cc").split()
        flags = "-O2", "-march=native", "-shared", "-fPIC"
        subprocess.run([*compiler, *flags, source, "-o", library], check=True)
        read = ctypes.CDLL(str(library)).read_memory
    read.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t]
    return read


def _library_matmuls() -> list[Matmul]:
    matmuls = [("torch", _torch_matmul, torch.float32)]
    if torch.backends.mkldnn.is_available():
        matmuls.append(("oneDNN, packed", _onednn_matmul, torch.float32))
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # Without it, bf16 is far slower.
            matmuls += [
                ("torch", _torch_matmul, torch.bfloat16),
                ("oneDNN, packed", _onednn_matmul, torch.bfloat16),
            ]
    return matmuls


def _torch_matmul(x: Tensor, weight: Tensor) -> Call:
    return partial(torch.nn.functional.linear, x, weight)


def _onednn_matmul(x: Tensor, weight: Tensor) -> Call:
    weight = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
    return partial(torch.ops.mkldnn._linear_pointwise, x, weight, None, "none", [], "")


def _tandem_matmul(ops: Ops, x: Tensor, weight: Tensor) -> Call:
    return partial(ops.linear(weight), x.float())


def _matmul_methods(matmuls: Sequence[Matmul], shapes: Sequence[Shape]) -> dict[str, Method]:
    operands = [(torch.randn(rows, ins), torch.randn(outs, ins)) for rows, ins, outs in shapes]
    flops = sum(2 * rows * inputs * outputs for rows, inputs, outputs in shapes)
    return {
        f"{name}, {str(dtype).removeprefix('torch.')}": Method(
            flops, [prepare(x.to(dtype), weight.to(dtype)) for x, weight in operands]
        )
        for name, prepare, dtype in matmuls
    }


def _seconds(call: Call) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
