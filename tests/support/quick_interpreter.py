"""Triton's interpreter spends most of its time on work that changes no result."""

from dataclasses import replace


def speed_up():
    """Stops it from patching Triton again in each helper, and from checks that it then drops."""
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    usual = InterpretedFunction.__call__

    def call(function, *arguments, **constants):
        if function.fn.__module__.startswith("tandem_compute"):  # The launch has patched Triton.
            return function.rewrite()(*arguments, **constants)
        return usual(function, *arguments, **constants)

    InterpretedFunction.__call__ = call
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
