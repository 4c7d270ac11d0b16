"""Finds each tensor's byte range in a checkpoint's safetensors or .bin files."""

import json
import mmap
import pickle
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint

_SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_COMPARED_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class StoredTensor:
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int
    end: int
    strides: tuple[int, ...] | None = None  # Only for a non-contiguous tensor in a .bin file.

    def mapped(self) -> Tensor:
        """Memory-maps the tensor. Pages are read on use, and count in RSS until it is freed."""
        page_start = self.start - self.start % mmap.ALLOCATIONGRANULARITY
        with self.file.open("rb") as file:
            size = self.end - page_start
            pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=page_start)
        flat = torch.frombuffer(pages, dtype=self.dtype, offset=self.start - page_start)
        return flat.as_strided(self.shape, self.strides) if self.strides else flat.view(self.shape)

    def middle(self, max_bytes: int) -> bytes:
        """Reads up to `max_bytes` from the middle of the tensor's data."""
        size = min(max_bytes, self.end - self.start)
        with self.file.open("rb", buffering=0) as file:
            file.seek((self.start + self.end - size) // 2)
            return file.read(size)

    def is_as_stored(self) -> bool:
        """False if `mapped` changes the values that are in the file."""
        return True

    def equals(self, other: Self) -> bool:
        if not (self.is_as_stored() and other.is_as_stored()):
            return False
        if (self.shape, self.dtype, self.strides) != (other.shape, other.dtype, other.strides):
            return False
        return all(a == b for a, b in zip(self._chunks(), other._chunks(), strict=True))

    def _chunks(self) -> Iterator[bytes]:
        with self.file.open("rb") as file:
            file.seek(self.start)
            for offset in range(self.start, self.end, _COMPARED_BYTES):
                yield file.read(min(_COMPARED_BYTES, self.end - offset))


def stored_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in checkpoint.weight_files():
        tensors |= tensors_in(path)
    return tensors


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    try:
        size = path.stat().st_size
        is_safetensors = path.suffix == ".safetensors"
        found = _index_safetensors(path, size) if is_safetensors else _index_bin(path)
    except (OSError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile) as error:
        raise StartupError(f"Cannot read the model's weights in {path.name}: {error}") from error
    needed = max((tensor.end for tensor in found.values()), default=0)
    if needed > size:
        raise StartupError(f"{path} is cut short: it has {size:,} of {needed:,} bytes.")
    return found


def _index_safetensors(path: Path, size: int) -> dict[str, StoredTensor]:
    """Parses the header here, because the safetensors library does not give file offsets."""
    with path.open("rb") as file:
        data_start = 8 + int.from_bytes(file.read(8), "little")
        if data_start > size:
            raise ValueError("it is cut short, or is no safetensors file (a Git LFS pointer?)")
        header = json.loads(file.read(data_start - 8))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise ValueError(f"{name} has the type {entry['dtype']}, which is not supported")
        start, end = (data_start + offset for offset in entry["data_offsets"])
        dtype = _SAFETENSORS_DTYPES[entry["dtype"]]
        tensors[name] = StoredTensor(path, tuple(entry["shape"]), dtype, start, end)
    return tensors


def _index_bin(path: Path) -> dict[str, StoredTensor]:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is cut short, or is not in the format of torch 1.6 and later")
    try:
        # On the meta device torch reads no data, and records each storage's file offset.
        loaded = torch.load(path, map_location="meta", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it holds more than tensors, and reading it could run code") from None
    if not isinstance(loaded, dict) or not all(isinstance(t, Tensor) for t in loaded.values()):
        raise ValueError("it is not a table of named tensors")
    tensors = {}
    for name, tensor in loaded.items():
        shape, strides, size = tuple(tensor.shape), tensor.stride(), tensor.itemsize
        start = tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * size
        elements = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        end = start + elements * size
        own_strides = None if tensor.is_contiguous() else strides
        tensors[name] = StoredTensor(path, shape, tensor.dtype, start, end, own_strides)
    return tensors
