"""Converts embeddings between tensors and the bytes that are sent over gRPC."""

import math

import torch
from torch import Tensor

from tandem_core.contract import DTYPES, dtype_name
from tandem_core.errors import ContractViolation
from tandem_core.v1.layout_pb2 import EmbeddingShape


def shape_of(rows: Tensor) -> EmbeddingShape:
    count, planes, width = rows.shape
    dtype = DTYPES[str(rows.dtype).removeprefix("torch.")]
    return EmbeddingShape(rows=count, planes=planes, width=width, dtype=dtype)


def to_bytes(rows: Tensor) -> bytes:
    return rows.contiguous().view(torch.uint8).numpy().tobytes()


def from_bytes(data: bytearray, shape: EmbeddingShape) -> Tensor:
    dtype = getattr(torch, dtype_name(shape.dtype))
    return torch.frombuffer(data, dtype=dtype).view(shape.rows, shape.planes, shape.width)


def is_finite(rows: Tensor) -> bool:
    # A NaN spreads to both extremes. Finding them is about 50 times as fast as `rows.isfinite()`.
    lowest, highest = rows.aminmax()
    return math.isfinite(lowest) and math.isfinite(highest)


def check_finite(rows: Tensor) -> None:
    if not is_finite(rows):
        finite = int(rows.isfinite().sum())
        raise ContractViolation(
            f"An embedding has {rows.numel() - finite} NaN or infinite values: "
            f"only {finite} of its {rows.numel()} are finite."
        )
