"""Where a layer reads this rank's shard of its weights."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tandem_compute.loading.weights import Indices, Weights
from tandem_compute.ops import Ops
from tandem_compute.ranks import Ranks
from tandem_decoder.model.architecture import Architecture
from tandem_decoder.model.shard import Shard


@dataclass(frozen=True, slots=True)
class LayerSource:
    """Everything that a layer needs to load its weights."""

    arch: Architecture
    shard: Shard
    ranks: Ranks
    ops: Ops
    weights: Weights
    prefix: str

    @property
    def rounds_updates(self) -> bool:
        """Whether a GPU rounds the sublayers' results to the model's dtype.

        float16 can overflow, so it is used only to halve an all-reduce. It is never used before a
        sandwich norm, because that norm lets training make the results arbitrarily large.
        """
        if self.weights.dtype != torch.float16:
            return True
        return self.ranks.size > 1 and not self.arch.names.after_mlp_norm

    def within(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def floats(self, name: str, *shape: int, rows: Indices | None = None) -> Tensor:
        """Reads a small tensor in float32, whatever the model's dtype."""
        return self.weights.read(self.prefix + name, *shape, rows=rows, dtype=torch.float32)

    def norm(self, name: str, width: int, order: Indices | None = None) -> Tensor:
        weight = self.floats(f"{name}.weight", width, rows=order).to(self.ops.device)
        # Arithmetic on a dry run's meta tensors would take over a second to import its kernels.
        return weight + 1 if self.arch.norms_add_one and not weight.is_meta else weight
