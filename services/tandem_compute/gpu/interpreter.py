"""Patches for Triton's interpreter, which runs the kernels on a CPU. Not imported on a GPU."""

from dataclasses import replace
from typing import Any

from triton.runtime import interpreter


def adapt() -> None:
    _allow_new_numpy()
    _skip_needless_work()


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
