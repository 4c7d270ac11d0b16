"""How fast this machine reads memory and multiplies matrices, on all cores, in several ways."""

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

BUFFER_BYTES = 1 << 30  # Well past any cache that one process can use.
CONTENDERS = 3

Shape = tuple[int, int, int]  # Rows, inputs, outputs.
Call = Callable[[], object]
Way = tuple[str, Callable[[Tensor, Tensor], Call], torch.dtype]  # It readies x and a weight.


class Method(NamedTuple):
    amount: float  # Bytes or FLOPs, in all parts together.
    parts: Sequence[Call]

    def rate(self, tries: int) -> float:
        """Others on the machine can only slow a try, so each part's quickest counts."""
        return self.amount / sum(min(_seconds(part) for _ in range(tries)) for part in self.parts)


class Meter:
    """Tries every method once, and keeps the quickest few to measure again."""

    def __init__(self, methods: dict[str, Method]) -> None:
        self.survey = {name: method.rate(tries=2) for name, method in methods.items()}
        ranked = sorted(self.survey, key=self.survey.__getitem__, reverse=True)[:CONTENDERS]
        self._kept = {n: methods[n] for n in ranked if self.survey[n] > self.survey[ranked[0]] / 2}

    def best(self) -> tuple[float, str]:
        return max((method.rate(tries=5), name) for name, method in self._kept.items())


def meters(shapes: Sequence[Shape]) -> tuple[Meter, Meter, Meter]:
    """Of bytes read a second, and of FLOPs a second at these shapes: libraries', then Tandem's."""
    ops = choose_ops("auto", None)
    ours = _products([(f"Tandem's {ops.name}", partial(_own, ops), torch.bfloat16)], shapes)
    return Meter(_readings(ops)), Meter(_products(_library_ways(), shapes)), Meter(ours)


def _readings(ops: Ops) -> dict[str, Method]:
    threads, read = torch.get_num_threads(), _compiled_reader()
    pool = ThreadPoolExecutor(threads)

    def in_c(buffer: Tensor, streams: int, ahead: int) -> None:
        shares = buffer.chunk(threads)
        list(pool.map(lambda s: read(s.data_ptr(), s.nbytes, streams, ahead), shares))

    count, calls = BUFFER_BYTES // 4, {}
    for pages, buffer in (("usual", torch.empty(count)), ("huge", Arena().take(count))):
        buffer.view(-1, 1 << 20).copy_(torch.rand(1 << 20))  # Unwritten pages are all one page.
        calls[f"torch.sum, {pages} pages"] = buffer.sum
        # Odd counts, as streams a power of two apart would compete for the same cache sets.
        for streams, ahead in product((1, 3, 7), (0, 1024)):
            name = f"C, {streams} stream(s){', prefetched' * bool(ahead)}, {pages} pages"
            calls[name] = partial(in_c, buffer, streams, ahead)
    weight = torch.rand(1024).bfloat16().repeat(BUFFER_BYTES // 2048, 1)
    calls["Tandem's product with one row"] = partial(ops.linear(weight), torch.rand(1, 1024))
    return {name: Method(BUFFER_BYTES, [call]) for name, call in calls.items()}


def _compiled_reader() -> Callable[..., int]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("read_memory.c"), Path(folder, "read.so")
        compiler = os.environ.get("CC", "cc").split()
        flags = "-O2", "-march=native", "-shared", "-fPIC"
        subprocess.run([*compiler, *flags, source, "-o", library], check=True)
        read = ctypes.CDLL(str(library)).read_memory
    read.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 3]
    return read


def _library_ways() -> list[Way]:
    ways = [("torch", _plain, torch.float32)]
    if torch.backends.mkldnn.is_available():
        ways.append(("oneDNN, packed", _packed, torch.float32))
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # Without it, bf16 is far slower.
            ways += [("torch", _plain, torch.bfloat16), ("oneDNN, packed", _packed, torch.bfloat16)]
    return ways


def _plain(x: Tensor, weight: Tensor) -> Call:
    return partial(torch.nn.functional.linear, x, weight)


def _packed(x: Tensor, weight: Tensor) -> Call:
    weight = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
    return partial(torch.ops.mkldnn._linear_pointwise, x, weight, None, "none", [], "")


def _own(ops: Ops, x: Tensor, weight: Tensor) -> Call:
    return partial(ops.linear(weight), x.float())


def _products(ways: Sequence[Way], shapes: Sequence[Shape]) -> dict[str, Method]:
    operands = [(torch.randn(rows, ins), torch.randn(outs, ins)) for rows, ins, outs in shapes]
    flops = sum(2 * rows * inputs * outputs for rows, inputs, outputs in shapes)
    return {
        f"{name}, {str(dtype).removeprefix('torch.')}": Method(
            flops, [prepare(x.to(dtype), weight.to(dtype)) for x, weight in operands]
        )
        for name, prepare, dtype in ways
    }


def _seconds(call: Call) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
