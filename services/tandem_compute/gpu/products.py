"""Which kernel multiplies, and in what tiles. The choice follows from shapes and the card alone."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tandem_compute.gpu import product_kernels as kernels
from tandem_compute.gpu.card import Card, ceil_div, power_of_two
from tandem_compute.gpu.packing import CHUNK_INPUTS, PackedLayer
from tandem_compute.ops import Activation, checked

_MAX_SPLITS = 8
_MIN_INPUTS_PER_SPLIT = 256
_PROGRAMS_PER_PROCESSOR = 3  # Enough for some to compute while others wait for memory.
_FINISHED_COLUMNS = 1024
_DEQUANTISED_CHUNKS = 64


class Tile(NamedTuple):
    rows: int
    columns: int
    inputs: int
    warps: int
    stages: int


@dataclass(frozen=True, slots=True)
class Grouping:
    order: Tensor  # Rows, by expert.
    counts: Tensor  # Each expert's rows, and zeros up to a power of two.


@dataclass(frozen=True, slots=True)
class Products:
    card: Card
    deterministic: bool

    def linear(self, layer: PackedLayer, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = len(x)
        checked(x, rows, layer.inputs)
        if residual is not None:
            checked(residual, rows, layer.outputs)
        if not rows:
            return self.card.empty(0, layer.outputs)
        if self.deterministic:
            return self.by_tiles(layer, x, residual)
        tensor_cores = self.card.has_tensor_cores(layer.dtype)
        if rows <= (1 if not layer.group_size else 2 if tensor_cores else 8):
            return self.by_vectors(layer, x, residual)
        # Unpacking costs four more bytes of traffic a weight, which only many rows repay.
        unpacks = rows > (256 if tensor_cores else 32)
        # cuBLAS may round float32 to tf32, by a setting that anything in the process can change.
        if layer.dtype != torch.float32 and (unpacks or not layer.group_size):
            return self._by_cublas(layer, x, residual)
        return self.by_tiles(layer, x, residual)

    def by_vectors(
        self,
        layer: PackedLayer,
        x: Tensor,
        residual: Tensor | None = None,
        expert_of: Tensor | None = None,
    ) -> Tensor:
        rows = len(x if expert_of is None else expert_of)
        out = self.card.empty(rows, layer.outputs)
        columns = 8 if layer.columns >= 16 * self.card.processors else 4
        # Each of a warp's 32 threads reads 16 bytes of a column at a time.
        per_warp = 1024 if layer.group_size else 512 // layer.weight.itemsize
        warps = min(power_of_two(ceil_div(layer.padded_inputs, per_warp)), 4)
        self.card.launch(
            kernels.multiply_vectors,
            (rows * layer.columns // columns,),
            *(_padded(x, layer), layer.weight, layer.groups, layer.bias, residual, out),
            *(expert_of, rows),
            **_shape_of(layer),
            **_ending_of(layer),
            FAN=rows // len(x),
            TILE_COLUMNS=columns,
            TILE_INPUTS=warps * per_warp,
            num_warps=warps,
            num_stages=1,
        )
        return out

    def by_tiles(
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
            # Only the device knows how rows fell, so this is the most tiles that they can need.
            grid, splits = (column_tiles, min(rows, rows // tile.rows + experts)), 1
        else:
            grid = ceil_div(rows, tile.rows), column_tiles
            splits = self._splits(layer, grid[0] * grid[1])
        whole = splits == 1
        out = self.card.empty(splits * rows, layer.outputs if whole else layer.columns)
        unfinished = {"OUTPUTS": layer.columns, "ACTIVATION": int(Activation.IDENTITY)}
        self.card.launch(
            kernels.multiply_tiles,
            (*grid, splits),
            *(_padded(x.to(layer.dtype), layer), layer.weight, layer.groups),
            *((layer.bias, residual) if whole else (None, None)),
            out,
            *((grouping.order, grouping.counts) if grouping else (None, None)),
            rows,
            **_shape_of(layer),
            **(_ending_of(layer) if whole else unfinished),
            FAN=rows // len(x),
            PADDED_EXPERTS=power_of_two(experts),
            TILE_ROWS=tile.rows,
            TILE_COLUMNS=tile.columns,
            TILE_INPUTS=tile.inputs,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out if whole else self._finished(layer, out, splits, residual)

    def _tile(self, layer: PackedLayer, rows: int) -> Tile:
        """When deterministic, one tile and so one machine code serves every batch."""
        if not self.card.has_tensor_cores(layer.dtype):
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
        if self.deterministic:
            return 1
        wanted = _PROGRAMS_PER_PROCESSOR * self.card.processors // programs
        return max(1, min(wanted, layer.padded_inputs // _MIN_INPUTS_PER_SPLIT, _MAX_SPLITS))

    def _by_cublas(self, layer: PackedLayer, x: Tensor, residual: Tensor | None) -> Tensor:
        weight = self._dequantised(layer) if layer.group_size else layer.weight
        x = _padded(x.to(layer.dtype), layer)
        if self.card.device.type == "cpu":  # Where torch has no product with a wider result.
            sums = torch.mm(x.float(), weight.float().T)
        else:
            sums = torch.mm(x, weight.T, out_dtype=torch.float32)
        bare = layer.bias is None and residual is None and layer.activation is Activation.IDENTITY
        if bare and layer.columns == layer.outputs:
            return sums
        return self._finished(layer, sums, 1, residual)

    def _dequantised(self, layer: PackedLayer) -> Tensor:
        out = self.card.empty(layer.columns, layer.padded_inputs, dtype=layer.dtype)
        chunks = out.numel() // CHUNK_INPUTS
        self.card.launch(
            kernels.dequantise,
            (ceil_div(chunks, _DEQUANTISED_CHUNKS),),
            *(layer.weight, layer.groups, out, chunks),
            GROUP=layer.group_size,
            CHUNKS=_DEQUANTISED_CHUNKS,
        )
        return out

    def _finished(
        self, layer: PackedLayer, sums: Tensor, splits: int, residual: Tensor | None
    ) -> Tensor:
        out = self.card.empty(len(sums) // splits, layer.outputs)
        self.card.launch(
            kernels.finish_sums,
            (len(out), ceil_div(layer.columns, _FINISHED_COLUMNS)),
            *(sums, layer.bias, residual, out, splits),
            COLUMNS=layer.columns,
            **_ending_of(layer),
            TILE_COLUMNS=_FINISHED_COLUMNS,
        )
        return out


def _padded(x: Tensor, layer: PackedLayer) -> Tensor:
    missing = layer.padded_inputs - layer.inputs
    return functional.pad(x, (0, missing)) if missing else x


def _shape_of(layer: PackedLayer) -> dict[str, int]:
    return {"INPUTS": layer.padded_inputs, "COLUMNS": layer.columns, "GROUP": layer.group_size}


def _ending_of(layer: PackedLayer) -> dict[str, int]:
    return {"OUTPUTS": layer.outputs, "ACTIVATION": int(layer.activation)}
