"""Embeddings in host memory: their shapes, their bytes, and the check that they are finite."""

import math

import torch
from torch import Tensor

from tandem_core.contract import DTYPES, dtype_name
from tandem_core.errors import ContractViolation
from tandem_core.v1.layout_pb2 import EmbeddingShape

_INFINITY_BITS = {
    dtype: int.from_bytes(torch.tensor([math.inf], dtype=dtype).view(torch.uint8).numpy(), "little")
    for dtype in (torch.float32, torch.bfloat16, torch.float16)
}


def shape_of(rows: Tensor) -> EmbeddingShape:
    count, planes, width = rows.shape
    dtype = DTYPES[str(rows.dtype).removeprefix("torch.")]
    return EmbeddingShape(rows=count, planes=planes, width=width, dtype=dtype)


def as_bytes(rows: Tensor) -> memoryview:
    """Shares the memory of contiguous rows."""
    return rows.flatten().view(torch.uint8).numpy().data


def as_rows(data: Tensor, shape: EmbeddingShape) -> Tensor:
    """Shares the memory of a uint8 tensor."""
    dtype = getattr(torch, dtype_name(shape.dtype))
    return data.view(dtype).view(shape.rows, shape.planes, shape.width)


def is_finite(values: Tensor) -> bool:
    """Reads the values as integers. In each sign, infinity and NaN are then the largest.

    NumPy does the work, because torch would wake its threads, which then spin for a while.
    """
    size, infinity = values.itemsize, _INFINITY_BITS[values.dtype]
    signed = values.view(torch.int32 if size == 4 else torch.int16).numpy()
    negative_infinity = infinity | 1 << (8 * size - 1)
    return bool(
        signed.max(initial=0) < infinity
        and signed.view(f"u{size}").max(initial=0) < negative_infinity
    )


def check_finite(rows: Tensor) -> None:
    if not is_finite(rows):
        finite = int(rows.isfinite().sum())
        raise ContractViolation(
            f"An embedding has {rows.numel() - finite} NaN or infinite values: "
            f"only {finite} of its {rows.numel()} are finite."
        )
