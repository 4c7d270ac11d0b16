"""A decoder-only transformer, written once against the ops."""

from collections.abc import Callable

import torch
from torch import Tensor

from tandem_compute.ops import Activation, Batch, LayerCache, Ops
from tandem_compute.weights import Weights, with_progress
from tandem_decoder.model.families import Architecture


class Layer:
    def __init__(self, arch: Architecture, ops: Ops, weights: Weights, index: int) -> None:
        def read(name: str, *shape: int) -> Tensor:
            return weights.read(f"{arch.prefix}layers.{index}.{name}.weight", *shape)

        self._ops, self._epsilon = ops, arch.norm_epsilon
        self._qkv_widths = [n * arch.head_dim for n in (arch.heads, arch.kv_heads, arch.kv_heads)]
        qkv = [
            read(f"self_attn.{letter}_proj", width, arch.width)
            for letter, width in zip("qkv", self._qkv_widths, strict=True)
        ]
        gate_up = [read(f"mlp.{name}_proj", arch.mlp_width, arch.width) for name in ("gate", "up")]
        self._attention_norm = read("input_layernorm", arch.width).float()
        self._qkv = ops.linear(torch.cat(qkv))
        self._attention_out = ops.linear(read("self_attn.o_proj", arch.width, self._qkv_widths[0]))
        self._mlp_norm = read("post_attention_layernorm", arch.width).float()
        self._gate_up = ops.linear(torch.cat(gate_up), activation=Activation.SWIGLU)
        self._down = ops.linear(read("mlp.down_proj", arch.width, arch.mlp_width))

    def __call__(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        qkv = self._qkv(self._ops.rms_norm(x, self._attention_norm, self._epsilon))
        queries, keys, values = qkv.split_with_sizes(self._qkv_widths, dim=1)
        x = self._attention_out(
            self._ops.attention(queries, keys, values, cache, batch), residual=x
        )
        gated = self._gate_up(self._ops.rms_norm(x, self._mlp_norm, self._epsilon))
        return self._down(gated, residual=x)


class Rotary:
    """Angles are looked up, as torch's cosine can give other bits in another place in a tensor."""

    def __init__(self, arch: Architecture) -> None:
        pairs = len(arch.rope_axes)
        frequencies = 1 / arch.rope_theta ** (torch.arange(pairs) / pairs)
        angles = torch.outer(torch.arange(arch.context).float(), frequencies)
        self._cos, self._sin = angles.cos(), angles.sin()
        self._axes = torch.tensor(arch.rope_axes)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, axes] to cosines and sines of [rows, pairs]."""
        per_pair = positions.index_select(1, self._axes)
        return self._cos.gather(0, per_pair), self._sin.gather(0, per_pair)


class Transformer:
    def __init__(self, arch: Architecture, ops: Ops, weights: Weights, blocks: int) -> None:
        self._ops, self._epsilon = ops, arch.norm_epsilon
        table_shape = arch.vocabulary, arch.width
        self._head = ops.linear(weights.read(arch.head_name, *table_shape))
        self._embeddings = weights.read(f"{arch.prefix}embed_tokens.weight", *table_shape)
        self._norm = weights.read(f"{arch.prefix}norm.weight", arch.width).float()
        self._layers = [
            (
                Layer(arch, ops, weights, index),
                LayerCache.allocate(blocks, arch.kv_heads, arch.head_dim, weights.dtype),
            )
            for index in with_progress(range(arch.layers), "layers")
        ]
        self.after_each_layer: Callable[[], None] = lambda: None
        self.rotary = Rotary(arch)
        self.forward = ops.compile(self._forward)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._embeddings.index_select(0, token_ids).float()

    def logits(self, x: Tensor) -> Tensor:
        return self._head(self._ops.rms_norm(x, self._norm, self._epsilon))

    def _forward(self, x: Tensor, batch: Batch) -> Tensor:
        for layer, cache in self._layers:
            x = layer(x, cache, batch)
            self.after_each_layer()
        return x
