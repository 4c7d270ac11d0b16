"""Weights in the panels that the kernels stream. linear.h and quantized.h give the layouts."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tandem_compute.awq import Matrix, Quantized
from tandem_compute.native.library import LinearArguments, QuantizedArguments
from tandem_compute.native.memory import Arena
from tandem_compute.ops import Activation

_INPUT_MULTIPLE = 32
# Packed a piece at a time, since a copy of a vocabulary's table would double a tier's peak memory.
_PANELS_AT_ONCE = 64


@dataclass(frozen=True, slots=True)
class PackedLayer:
    words: Tensor  # int32 [panels, words of one output, outputs in a panel]
    biases: Tensor | None
    inputs: int
    outputs: int
    dtype: torch.dtype
    activation: Activation
    group_size: int

    def arguments(self) -> LinearArguments:
        """For a call that has no rows yet."""
        kind = QuantizedArguments if self.group_size else LinearArguments
        return kind(
            bias=None if self.biases is None else self.biases.data_ptr(),
            weight=self.words.data_ptr(),
            inputs=self.inputs,
            padded_inputs=self.inputs + -self.inputs % _INPUT_MULTIPLE,
            outputs=self.outputs,
            panels=self.words.shape[0],
            is_bf16=self.dtype == torch.bfloat16,
            activation=self.activation,
            group_size=self.group_size,
        )

    def rows(self, outputs: Tensor) -> Tensor:
        """Some rows of the plain weight that this was packed from."""
        size = self.words.shape[2]
        found = self.words[outputs // size, :, outputs % size].contiguous()
        return found.view(self.dtype)[:, : self.inputs].float().contiguous()


class Packer:
    def __init__(self, lanes: int) -> None:
        self._panel = 2 * lanes
        self._arena = Arena()

    def pack(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        activation: Activation = Activation.IDENTITY,
    ) -> PackedLayer:
        outputs, inputs = weight.shape
        parts = 2 if activation is Activation.SWIGLU else 1
        if isinstance(weight, Quantized):
            words, dtype, group_size = _quantized_words(weight), torch.int32, weight.group_size
        else:
            words, dtype, group_size = _plain_words(weight), weight.dtype, 0
        biases = None if bias is None else self._in_panels(_as_words(bias.float()[:, None]), parts)
        panels = self._in_panels(words, parts)
        return PackedLayer(panels, biases, inputs, outputs // parts, dtype, activation, group_size)

    def _in_panels(self, words: Tensor, parts: int) -> Tensor:
        """With two parts, each panel has some gates and then their ups."""
        size = self._panel // parts
        count = -(-len(words) // parts // size)
        panels = self._arena.take(count, words.shape[1], parts, size, dtype=torch.int32)
        for part, places in zip(words.chunk(parts), panels.unbind(2), strict=True):
            pieces = part.split(_PANELS_AT_ONCE * size), places.split(_PANELS_AT_ONCE)
            for piece, place in zip(*pieces, strict=True):
                padded = functional.pad(piece, (0, 0, 0, -len(piece) % size))
                place.copy_(padded.unflatten(0, (-1, size)).transpose(1, 2))
        return panels.flatten(2)


def _plain_words(weight: Tensor) -> Tensor:
    """A word holds one float32 input's weight, or two neighbouring bf16 ones."""
    if weight.dtype not in (torch.bfloat16, torch.float32):
        raise ValueError(f"The kernels store bfloat16 or float32, not {weight.dtype}.")
    padding = -weight.shape[1] % _INPUT_MULTIPLE
    return _as_words(functional.pad(weight, (0, padding)) if padding else weight)


def _quantized_words(weight: Quantized) -> Tensor:
    # A float16 scale leaves the lowest bits of a float32 empty.
    trailers = _as_words(weight.scales.float()) | weight.zeros
    groups = weight.words.unflatten(1, (-1, weight.group_size // 8))
    return torch.cat([groups, trailers[..., None]], dim=2).flatten(1)


def _as_words(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.int32)
