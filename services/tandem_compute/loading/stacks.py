"""Reads experts that a checkpoint stacks in two tensors, as if each had its own layers."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from tandem_compute.loading.tensor_files import StoredTensor
from tandem_compute.loading.weights import Weights
from tandem_core.errors import StartupError

# The layers in each stack, in the order of their outputs.
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_SCALES = "_scale_inv"  # An FP8 stack's scales have its name with this ending, and its layout.


@contextmanager
def unstacked(weights: Weights, prefix: str, count: int, outer: int, inner: int) -> Iterator[None]:
    """Inside the block, `weights` has tensors such as `{prefix}7.up_proj.weight`.

    `outer` is the model's width, and `inner` is an expert's. Without stacks, this does nothing.
    """
    stored, views = weights.stored, {}
    shapes = (2 * inner, outer), (outer, inner)
    for (stack, layers), (outputs, inputs) in zip(_STACKS.items(), shapes, strict=True):
        if (name := prefix + stack) not in stored:
            continue
        # Qwen3-VL's stacks are transposed. As in transformers, a square one is taken as it is.
        is_transposed = stored[name].shape != (count, outputs, inputs)
        if is_transposed and stored[name].shape != (count, inputs, outputs):
            raise StartupError(
                f"The model's {name} is {list(stored[name].shape)}, but its config implies "
                f"{[count, outputs, inputs]}."
            )
        for ending in ("", _SCALES):
            if (tensor := stored.get(name + ending)) and len(tensor.shape) == 3:
                weights.ignore(name + ending)
                for expert, layer, view in _views(tensor, layers, is_transposed=is_transposed):
                    views[f"{prefix}{expert}.{layer}.weight{ending}"] = view
    weights.stored = ChainMap(views, stored) if views else stored  # type: ignore[arg-type]
    try:
        yield
    finally:
        weights.stored = stored  # The fingerprint covers only what the files have.


def dequantized_stack(weights: Weights, name: str) -> Tensor:
    """Reads a whole FP8 stack as floats, in the shape that it is stored in."""
    count, *shape = weights.stored[name].shape
    views = {
        f"{name}.{expert}.weight{ending}": view
        for ending in ("", _SCALES)
        if name + ending in weights
        for expert, _, view in _views(weights.stored[name + ending], ("",), is_transposed=False)
    }
    apart = Weights(weights.checkpoint, weights.dtype_name, views)
    return torch.stack([apart.read(f"{name}.{expert}.weight", *shape) for expert in range(count)])


def _views(
    stack: StoredTensor, layers: tuple[str, ...], *, is_transposed: bool
) -> Iterator[tuple[int, str, StoredTensor]]:
    count, rows, columns = stack.shape
    of_expert, of_row, of_column = stack.strides or (rows * columns, columns, 1)
    if is_transposed:
        rows, columns, of_row, of_column = columns, rows, of_column, of_row
    rows //= len(layers)
    for expert in range(count):
        for index, layer in enumerate(layers):
            start = (
                stack.start + (expert * of_expert + index * rows * of_row) * stack.dtype.itemsize
            )
            view = replace(stack, shape=(rows, columns), start=start, strides=(of_row, of_column))
            yield expert, layer, view
