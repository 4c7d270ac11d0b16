"""Patches for Triton's interpreter, which runs the kernels on a CPU. Not imported on a GPU."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from triton.runtime import interpreter

_CPU_OPS = torch.library.Library("aten", "IMPL", "CPU")


def adapt() -> None:
    _allow_new_numpy()
    _skip_needless_work()
    # torch has these ops only for CUDA.
    _CPU_OPS.impl("mm.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype))
    _CPU_OPS.impl("_flash_attention_forward", _flash_attention)


def _flash_attention(
    queries: Tensor, keys: Tensor, values: Tensor, rows: Tensor, tokens: Tensor, *_: object
) -> tuple[Tensor, ...]:
    """Causal attention for one sequence. The GPU leaves other rows unwritten, so they are NaN."""
    (first, end), (start, stop) = rows.tolist(), tokens.tolist()
    out = torch.full_like(queries, torch.nan)
    if first < end:
        operands = queries[first:end], keys[start:stop], values[start:stop]
        query, key, value = (each.float().transpose(0, 1) for each in operands)
        mask = torch.ones(end - first, stop - start, dtype=torch.bool).tril(
            stop - start - end + first
        )
        result = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        out[first:end] = result.transpose(0, 1)
    return out, *(torch.empty(0) for _ in range(4))


def _allow_new_numpy() -> None:
    """Triton 3.6 calls int() on an array for a loop's bound, and NumPy refuses that from 2.4 on."""
    original = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _skip_needless_work() -> None:
    """Skips the interpreter's slowest work: patching Triton in every call, and overflow checks."""
    original = interpreter.InterpretedFunction.__call__
    patched: set[str] = set()

    def call(function: Any, *arguments: Any, **constants: Any) -> Any:
        # The kernel launch has already patched Triton for Tandem's helpers. Each of Triton's own
        # modules needs to be patched once.
        module = function.fn.__module__
        if module in patched or module.startswith("tandem_compute"):
            return function.rewrite()(*arguments, **constants)
        patched.add(module)
        return original(function, *arguments, **constants)

    interpreter.InterpretedFunction.__call__ = call
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
