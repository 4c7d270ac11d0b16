"""Chooses a matmul kernel and its tile sizes, from only the shapes and the GPU."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tandem_compute.gpu.device import Gpu, ceil_div, next_power_of_two
from tandem_compute.gpu.matmul import matmul_kernels as kernels
from tandem_compute.gpu.matmul.packing import CHUNK_INPUTS, PackedLayer
from tandem_compute.ops import Activation, checked

_MAX_SPLITS = 8
_MIN_INPUTS_PER_SPLIT = 256
_PROGRAMS_PER_SM = 3  # Enough for some to compute while others wait for memory.
_EPILOGUE_COLUMNS = 2048
_DEQUANTISED_CHUNKS = 64


class Tile(NamedTuple):
    rows: int
    columns: int
    inputs: int
    warps: int
    stages: int


@dataclass(frozen=True, slots=True)
class Grouping:
    order: Tensor  # Row indices, sorted by expert.
    counts: Tensor  # The number of rows of each expert, padded with zeros to a power of two.


@dataclass(frozen=True, slots=True)
class Matmul:
    gpu: Gpu
    deterministic: bool
    max_triton_rows: int | None = None  # Larger products use cuBLAS. None chooses by the layer.

    def linear(self, layer: PackedLayer, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = len(x)
        if residual is not None:
            checked(residual, rows, layer.outputs)
        if not rows:
            return self.gpu.empty(0, layer.outputs, dtype=layer.result_dtype)
        if self.deterministic:
            return self.gemm(layer, x, residual)
        tensor_cores = self.gpu.has_tensor_cores(layer.dtype)
        if layer.group_size:
            # Dequantizing for cuBLAS moves four more bytes for each weight, so it needs many rows.
            max_gemv_rows, max_triton_rows = (2, 256) if tensor_cores else (8, 32)
        else:
            max_gemv_rows = max_triton_rows = 1
        if self.max_triton_rows is not None:
            max_triton_rows = self.max_triton_rows
        # cuBLAS may round float32 to TF32, by a global setting that any library can change.
        if rows > max_triton_rows and layer.dtype != torch.float32:
            return self._cublas_gemm(layer, x, residual)
        multiply = self.gemv if rows <= max_gemv_rows else self.gemm
        return multiply(layer, x, residual)

    def gemv(
        self,
        layer: PackedLayer,
        x: Tensor,
        residual: Tensor | None = None,
        expert_of: Tensor | None = None,
    ) -> Tensor:
        rows = len(x if expert_of is None else expert_of)
        out = self.gpu.empty(rows, layer.outputs, dtype=layer.result_dtype)
        columns = 8 if layer.columns >= 16 * self.gpu.sm_count else 4
        # Each of a warp's 32 threads reads 16 bytes of a column at a time.
        per_warp = 512 * layer.padded_inputs // (layer.weight.shape[-1] * layer.weight.itemsize)
        warps = min(next_power_of_two(ceil_div(layer.padded_inputs, per_warp)), 4)
        self.gpu.launch(
            kernels.multiply_vectors,
            (rows * layer.columns // columns,),
            _operand(x, layer),
            layer.weight,
            layer.groups,
            layer.bias,
            residual,
            out,
            expert_of,
            rows,
            **_shape_constants(layer),
            **_epilogue_constants(layer),
            FAN=rows // len(x),
            TILE_COLUMNS=columns,
            TILE_INPUTS=warps * per_warp,
            num_warps=warps,
            num_stages=1,
        )
        return out

    def gemm(
        self,
        layer: PackedLayer,
        x: Tensor,
        residual: Tensor | None = None,
        grouping: Grouping | None = None,
    ) -> Tensor:
        rows = len(grouping.order if grouping else x)
        experts = len(layer.weight) if grouping else 1
        tile = self._tile(layer, ceil_div(rows, experts))
        column_tiles = ceil_div(layer.columns, tile.columns)
        if grouping:
            # The host does not know the routing, so launch the most tiles that can be needed.
            grid, splits = (column_tiles, min(rows, rows // tile.rows + experts)), 1
        else:
            grid = ceil_div(rows, tile.rows), column_tiles
            splits = self._splits(layer, grid[0] * grid[1])
        is_unsplit = splits == 1
        if is_unsplit:
            out = self.gpu.empty(rows, layer.outputs, dtype=layer.result_dtype)
        else:
            out = self.gpu.empty(splits * rows, layer.columns)
        no_epilogue = {"OUTPUTS": layer.columns, "ACTIVATION": int(Activation.IDENTITY)}
        self.gpu.launch(
            kernels.multiply_tiles,
            (*grid, splits),
            _operand(x, layer),
            layer.weight,
            layer.groups,
            layer.bias if is_unsplit else None,
            residual if is_unsplit else None,
            out,
            grouping.order if grouping else None,
            grouping.counts if grouping else None,
            rows,
            **_shape_constants(layer),
            **(_epilogue_constants(layer) if is_unsplit else no_epilogue),
            FAN=rows // len(x),
            PADDED_EXPERTS=next_power_of_two(experts),
            TILE_ROWS=tile.rows,
            TILE_COLUMNS=tile.columns,
            TILE_INPUTS=tile.inputs,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out if is_unsplit else self._epilogue(layer, out, splits, layer.bias, residual)

    def _tile(self, layer: PackedLayer, rows: int) -> Tile:
        """In deterministic mode, every batch uses one tile, and so the same machine code."""
        if not self.gpu.has_tensor_cores(layer.dtype):
            height = 32 if self.deterministic or rows > 16 else 16
            tile = Tile(height, 64, 32, warps=4, stages=2)
        elif self.deterministic:
            tile = Tile(64, 64, 64, warps=4, stages=4)
        elif rows <= 32:
            tile = Tile(16 if rows <= 16 else 32, 64, 128, warps=4, stages=4)
        else:
            tile = Tile(64, 128, 64, warps=4, stages=3)
        return tile._replace(inputs=CHUNK_INPUTS) if layer.group_size else tile

    def _splits(self, layer: PackedLayer, programs: int) -> int:
        """The split-K factor: enough programs to fill the GPU."""
        if self.deterministic:
            return 1
        wanted = _PROGRAMS_PER_SM * self.gpu.sm_count // programs
        return max(1, min(wanted, layer.padded_inputs // _MIN_INPUTS_PER_SPLIT, _MAX_SPLITS))

    def _cublas_gemm(self, layer: PackedLayer, x: Tensor, residual: Tensor | None) -> Tensor:
        weight = self._dequantised(layer) if layer.group_size else layer.weight
        x = _operand(x, layer)
        if layer.rounds:
            sums, bias = functional.linear(x, weight, layer.cublas_bias), None
        else:
            sums, bias = torch.mm(x, weight.T, out_dtype=torch.float32), layer.bias
        is_plain = bias is None and layer.activation is Activation.IDENTITY
        if is_plain and residual is None and layer.columns == layer.outputs:
            return sums
        return self._epilogue(layer, sums, 1, bias, residual)

    def _dequantised(self, layer: PackedLayer) -> Tensor:
        out = self.gpu.empty(layer.columns, layer.padded_inputs, dtype=layer.dtype)
        chunks = out.numel() // CHUNK_INPUTS
        self.gpu.launch(
            kernels.dequantise,
            (ceil_div(chunks, _DEQUANTISED_CHUNKS),),
            layer.weight,
            layer.groups,
            out,
            chunks,
            GROUP=layer.group_size,
            CHUNKS=_DEQUANTISED_CHUNKS,
        )
        return out

    def _epilogue(
        self,
        layer: PackedLayer,
        sums: Tensor,
        splits: int,
        bias: Tensor | None,
        residual: Tensor | None,
    ) -> Tensor:
        out = self.gpu.empty(len(sums) // splits, layer.outputs, dtype=layer.result_dtype)
        self.gpu.launch(
            kernels.finish_sums,
            (len(out), ceil_div(layer.columns, _EPILOGUE_COLUMNS)),
            sums,
            bias,
            residual,
            out,
            splits,
            COLUMNS=layer.columns,
            **_epilogue_constants(layer),
            TILE_COLUMNS=_EPILOGUE_COLUMNS,
        )
        return out


def _operand(x: Tensor, layer: PackedLayer) -> Tensor:
    """In a model, only a router needs the cast, and only unusual widths need the padding."""
    x = checked(x, len(x), layer.inputs, dtype=layer.model_dtype).to(layer.dtype)
    missing = layer.padded_inputs - layer.inputs
    return functional.pad(x, (0, missing)) if missing else x


def _shape_constants(layer: PackedLayer) -> dict[str, int]:
    return {"INPUTS": layer.padded_inputs, "COLUMNS": layer.columns, "GROUP": layer.group_size}


def _epilogue_constants(layer: PackedLayer) -> dict[str, int]:
    return {"OUTPUTS": layer.outputs, "ACTIVATION": int(layer.activation)}
