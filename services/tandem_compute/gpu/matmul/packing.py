"""Packs weights into the layout that the Triton kernels read.

Both dims of a matrix are padded with zeros, so that every row is aligned. SwiGLU's gate and up rows
are interleaved, so that one tile has both operands of each output.

4-bit weights are packed in chunks of 128 inputs, or 16 words. Nibble j of word w is input 16j + w.
So one shift and mask extracts 16 adjacent inputs, called a plane, with no shuffle.
FP8 weights are bytes in their own order, padded to whole chunks.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from tandem_compute.gpu.device import round_up
from tandem_compute.matrices import FLOAT8_FACTOR, Float8, Matrix, Quantized, unpack
from tandem_compute.ops import Activation
from tandem_core.errors import StartupError

CHUNK_INPUTS = 128
PLANE_INPUTS = 16
_ALIGNMENT = 16
_GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True, slots=True)
class PackedLayer:
    """One linear layer. In a stack of experts, `weight` and `groups` have a leading expert dim."""

    weight: Tensor  # [columns, padded inputs], or int32 words of [columns, padded inputs / 8]
    # [columns, groups]: `Quantized.scales_and_zeros`, or FP8's scales times FLOAT8_FACTOR.
    groups: Tensor | None
    group_size: int  # 0 for plain weights.
    bias: Tensor | None
    activation: Activation
    inputs: int
    outputs: int  # After the activation.
    model_dtype: torch.dtype
    rounds: bool  # Whether the result is in `model_dtype`, or else in float32.
    # The bias in `model_dtype`, if cuBLAS can add it: it needs one dtype for all of its tensors.
    cublas_bias: Tensor | None

    @classmethod
    def of(
        cls,
        matrix: Matrix,
        bias: Tensor | None,
        activation: Activation,
        device: torch.device,
        dtype: torch.dtype,
        *,
        rounds: bool = False,
    ) -> Self:
        outputs, inputs = matrix.shape
        gated = activation is Activation.SWIGLU

        def interleave_and_pad(rows: Tensor, width: int) -> Tensor:
            if gated:
                rows = torch.stack(rows.chunk(2), dim=1).flatten(0, 1)
            padding = (0, width - rows.shape[1], 0, -outputs % _ALIGNMENT)
            return (functional.pad(rows, padding) if any(padding) else rows).contiguous()

        matrix = matrix.to(device)
        if isinstance(matrix, Quantized):
            group_size, padded = matrix.group_size, round_up(inputs, CHUNK_INPUTS)
            if group_size not in _GROUP_SIZES:
                raise StartupError(
                    f"The model's 4-bit groups have {group_size} inputs. The GPU kernels take "
                    f"{', '.join(map(str, _GROUP_SIZES))}."
                )
            weight = _repack_as_planes(interleave_and_pad(matrix.words, padded // 8))
            groups = interleave_and_pad(matrix.scales_and_zeros(), padded // group_size)
        elif isinstance(matrix, Float8):
            group_size, padded = matrix.group_size, round_up(inputs, CHUNK_INPUTS)
            weight = interleave_and_pad(matrix.codes.view(torch.int8), padded)
            groups = interleave_and_pad(matrix.scales * FLOAT8_FACTOR, padded // group_size)
        else:
            weight = interleave_and_pad(matrix, round_up(inputs, _ALIGNMENT))
            groups, group_size = None, 0
        if bias is not None:
            bias = interleave_and_pad(bias.to(device).float()[:, None], 1).flatten()
        if gated:
            outputs //= 2
        cublas_bias = bias.to(dtype) if bias is not None and rounds else None
        return cls(
            weight,
            groups,
            group_size,
            bias,
            activation,
            inputs,
            outputs,
            dtype,
            rounds,
            cublas_bias,
        )

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the operands. It is float32 for a router. Sums are always in float32."""
        if self.group_size or self.weight.dtype == self.model_dtype:
            return self.model_dtype
        return torch.float32

    @property
    def result_dtype(self) -> torch.dtype:
        return self.model_dtype if self.rounds else torch.float32

    @property
    def columns(self) -> int:
        """The width of the matmul's result before the activation, including padding."""
        return self.weight.shape[-2]

    @property
    def padded_inputs(self) -> int:
        return self.weight.shape[-1] * (8 if self.weight.dtype == torch.int32 else 1)

    def empty_stack(self, count: int) -> Self:
        weight = self.weight.new_empty(count, *self.weight.shape)
        groups = None if self.groups is None else self.groups.new_empty(count, *self.groups.shape)
        return replace(self, weight=weight, groups=groups)

    def put(self, index: int, layer: Self) -> None:
        """Copies an expert into this stack."""
        if layer._signature != self._signature:
            raise ValueError("The routing needs experts of one shape and one precision.")
        self.weight[index].copy_(layer.weight)
        if self.groups is not None and layer.groups is not None:
            self.groups[index].copy_(layer.groups)

    @property
    def _signature(self) -> tuple[int, int, int, torch.dtype]:
        return self.inputs, self.outputs, self.group_size, self.weight.dtype


def _repack_as_planes(words: Tensor) -> Tensor:
    planes = words.unflatten(1, (-1, 8, PLANE_INPUTS // 8)).unbind(2)
    packed = unpack(planes[0]).int()
    for nibble in range(1, 8):
        packed |= unpack(planes[nibble]).int() << 4 * nibble
    return packed.flatten(1)
