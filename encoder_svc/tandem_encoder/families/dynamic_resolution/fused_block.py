"""A Qwen or GLM block for GPUs: four matrix products, attention, and five elementwise kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import varlen
from transformers.activations import ACT2FN

from tandem_compute.gpu import tower as kernels
from tandem_compute.gpu.device import Gpu
from tandem_encoder.families.common.attention import AttentionWindows, attend_in_runs, on_torch
from tandem_encoder.families.common.modules import ModuleLoader

# The MLP runs on this many patches at a time, which bounds the memory of its activations.
_PATCHES_PER_MLP = 16384
# cuBLAS's fastest kernels need aligned rows, and Qwen2.5-VL's 3,420 is not even a multiple of 8.
_MLP_ALIGNMENT = 64
_SWISH_BETAS = {"silu": 1.0, "quick_gelu": 1.702}

_Linear = tuple[Tensor, Tensor | None]  # Weight and bias.
_Norm = tuple[Tensor, Tensor | None, float]  # Weight, bias and epsilon.


class FusedBlock(nn.Module):
    """This is a module so that the pipeline's forward hook runs after each block."""

    def __init__(self, empty: Any, config: Any, loader: ModuleLoader, prefix: str) -> None:
        super().__init__()

        def read(name: str) -> _Linear:
            module, path = empty.get_submodule(name), f"{prefix}{name}."
            weight, bias = loader.tensor(f"{path}weight", module.weight), None
            if getattr(module, "bias", None) is not None:
                bias = loader.tensor(f"{path}bias", module.bias)
            return weight, bias

        def read_norm(name: str) -> _Norm:
            norm = empty.get_submodule(name)
            return *read(name), getattr(norm, "eps", None) or norm.variance_epsilon

        self._norm1, self._norm2 = read_norm("norm1"), read_norm("norm2")
        self._qkv, self._proj = read("attn.qkv"), read("attn.proj")
        # Each family has other names for these, in one order: the gate if any, up, and down.
        names = [name for name, child in empty.mlp.named_children() if isinstance(child, nn.Linear)]
        *ups, (down, down_bias) = (read(f"mlp.{name}") for name in names)
        padding = -down.shape[1] % _MLP_ALIGNMENT
        self._up, self._is_gated = _merged(ups, padding), len(ups) == 2
        self._down = functional.pad(down, (0, padding)), down_bias
        self._beta = _SWISH_BETAS.get(config.hidden_act)
        self._activation = ACT2FN[config.hidden_act]
        self._heads, self._gpu = config.num_heads, Gpu.of(down.device)
        self._has_flash = _has_flash(self._gpu, down.dtype, head_dim=len(down) // self._heads)

    def forward(self, x: Tensor, windows: AttentionWindows) -> None:
        """Updates [patches, hidden size] in place."""
        normed = kernels.add_and_norm(self._gpu, x, None, *self._norm1)
        attended = functional.linear(self._attend(normed, windows), *self._proj)
        normed = kernels.add_and_norm(self._gpu, x, attended, *self._norm2)
        for at in range(0, len(x), _PATCHES_PER_MLP):
            part = slice(at, at + _PATCHES_PER_MLP)
            hidden = self._activate(functional.linear(normed[part], *self._up))
            x[part].add_(functional.linear(hidden, *self._down))

    def _attend(self, x: Tensor, windows: AttentionWindows) -> Tensor:
        qkv = functional.linear(x, *self._qkv).view(len(x), 3, self._heads, -1)
        kernels.rotate(self._gpu, qkv, windows.cos, windows.sin)
        if windows.gathers:
            queries, keys, values = qkv.unbind(1)
            return windows.gathers.attend(queries, keys, values, on_torch).flatten(1)
        if not self._has_flash:
            queries, keys, values = qkv[None].unbind(2)
            return attend_in_runs(queries, keys, values, windows.runs).reshape(len(x), -1)
        queries, keys, values = qkv.unbind(1)
        starts, longest = windows.starts, max(patches for _, patches in windows.runs)
        # These seven arguments are the same in every torch from 2.10 on.
        out: Any = varlen.varlen_attn(queries, keys, values, starts, starts, longest, longest)
        flat: Tensor = out.reshape(len(x), -1)
        return flat

    def _activate(self, x: Tensor) -> Tensor:
        if self._beta:
            return kernels.swish(self._gpu, x, self._beta, is_gated=self._is_gated)
        gate, *up = x.chunk(2, dim=1) if self._is_gated else (x,)
        activated: Tensor = self._activation(gate)
        return activated * up[0] if up else activated


def _merged(linears: Sequence[_Linear], padding: int) -> _Linear:
    """Joins the outputs of linear layers, and adds `padding` zeros after each."""
    weights = [functional.pad(weight, (0, 0, 0, padding)) for weight, _ in linears]
    biases = [functional.pad(bias, (0, padding)) for _, bias in linears if bias is not None]
    return torch.cat(weights), torch.cat(biases) if biases else None


def _has_flash(gpu: Gpu, dtype: torch.dtype, head_dim: int) -> bool:
    """FlashAttention needs 16 bits, and a newer GPU than a T4."""
    is_built = gpu.device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return is_built and gpu.has_tensor_cores(dtype) and head_dim % 8 == 0 and head_dim <= 256
