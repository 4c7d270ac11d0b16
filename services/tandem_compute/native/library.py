"""Finds a build of the C kernels and calls it through ctypes. The structs mirror csrc/."""

import ctypes
from collections.abc import Sequence
from ctypes import Structure, c_float, c_int32, c_void_p
from enum import IntEnum
from itertools import chain
from pathlib import Path

from tandem_compute.cpu_flags import cpu_has
from tandem_compute.native.names import name_of
from tandem_compute.ops import Batch

# The builds, fastest first, and the CPU flags that each one needs.
VARIANTS = {
    "avx512_vnni": ("avx512_f", "avx512_bw", "avx512_vnni"),
    "avx512": ("avx512_f", "avx512_bw"),
    "avx2": ("avx2", "fma3"),
    "portable": (),
}


class Format(IntEnum):
    """The storage format of weights or of a KV cache."""

    FLOAT32, BF16, INT8, INT16, AWQ, INT12, FLOAT8 = range(7)


def usable_builds() -> dict[str, Path]:
    """The builds that were compiled and that this CPU can run, fastest first."""
    return {
        variant: path
        for variant, needed in VARIANTS.items()
        if all(map(cpu_has, needed))
        for path in Path(__file__).parent.glob(f"{name_of(variant)}.*so")
    }


def has_any_build() -> bool:
    """It also counts builds from another version of the source."""
    return any(Path(__file__).parent.glob("kernels_*.so"))


def _fields(pointers: str, integers: str) -> list[tuple[str, type]]:
    """Declares pointer fields and then int32 fields, from names that are separated by spaces."""
    return [(name, c_void_p) for name in pointers.split()] + [
        (name, c_int32) for name in integers.split()
    ]


class BatchArguments(Structure):
    _fields_ = (
        *_fields("slots visible table_starts tables cos sin", "rotary_pairs sequences"),
        *_fields("states saves", ""),
    )


class CacheArguments(Structure):
    _fields_ = _fields("keys values scales", "kv_heads head_dim format")


class LinearArguments(Structure):
    _fields_ = _fields(
        "x bias residual weight scales out",
        "rows inputs padded_inputs outputs panels format activation group_size input_bits",
    )


class ExpertsArguments(Structure):
    _fields_ = (
        *_fields("x logits bias residual layers out", "rows width experts chosen normalises"),
        ("scale", c_float),
        ("softmax", c_int32),
    )


class NormArguments(Structure):
    _fields_ = (*_fields("x weight bias residual out", "rows width"), ("epsilon", c_float))


class RotaryArguments(Structure):
    _fields_ = (
        *_fields("queries keys values query_norm key_norm out", ""),
        ("cache", CacheArguments),
        *_fields("", "rows heads row_stride"),
        ("scale", c_float),
        ("epsilon", c_float),
    )


class AttentionArguments(Structure):
    _fields_ = (*_fields("queries out", ""), ("cache", CacheArguments), *_fields("", "rows heads"))


class GatedDeltaArguments(Structure):
    _fields_ = (
        *_fields("qkv z b a convolution decay_rates step_bias norm matrices history out", ""),
        *_fields("", "qkv_stride z_stride b_stride a_stride"),
        *_fields("", "rows key_heads value_heads key_dim value_dim taps channels"),
        ("epsilon", c_float),
    )


class GateArguments(Structure):
    _fields_ = _fields("x logits residual out", "rows width logit_width logit_stride")


class WindowsArguments(Structure):
    _fields_ = _fields(
        "queries keys values out",
        "query_stride key_stride value_stride windows patches heads head_dim bits query_patches",
    )


_KERNELS = {
    LinearArguments: "tandem_linear",
    ExpertsArguments: "tandem_experts",
    NormArguments: "tandem_norm",
    RotaryArguments: "tandem_rotate_and_store",
    AttentionArguments: "tandem_attend",
    GatedDeltaArguments: "tandem_gated_delta",
    GateArguments: "tandem_gate",
    WindowsArguments: "tandem_attend_in_windows",
}


class Library:
    def __init__(self, path: Path, threads: int) -> None:
        library = ctypes.CDLL(str(path))
        library.tandem_start_threads(threads)
        self.lanes: int = library.tandem_lanes()
        self.kernels: dict[type[Structure], int | None] = {
            kind: ctypes.cast(library[name], c_void_p).value for kind, name in _KERNELS.items()
        }
        self.run = library.tandem_run
        self.run.restype = ctypes.c_bool


class Program:
    """A list of kernel calls that run in one C call, without the GIL.

    It holds raw pointers, so the caller must keep the tensors alive.
    """

    def __init__(self, library: Library, calls: Sequence[Structure]) -> None:
        self._run = library.run
        self._calls = calls
        pairs = [(library.kernels[type(call)], ctypes.addressof(call)) for call in calls]
        self._table = (c_void_p * (2 * len(calls)))(*chain.from_iterable(pairs))

    def run(self, batch: Batch | None) -> None:
        metadata = BatchArguments()
        if batch is not None:
            arrays = batch.slots, batch.visible, batch.table_starts, batch.tables
            pointers = [tensor.data_ptr() for tensor in (*arrays, batch.cos, batch.sin)]
            metadata = BatchArguments(*pointers, batch.cos.shape[1], batch.sequences)
            if batch.states is not None and batch.saves is not None:
                metadata.states, metadata.saves = batch.states.data_ptr(), batch.saves.data_ptr()
        if not self._run(self._table, len(self._calls), ctypes.byref(metadata)):
            raise MemoryError("A kernel could not allocate its working memory.")
