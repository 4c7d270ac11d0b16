"""A Jinja environment in which escaped text behaves like the real text.

For example, `'</think>' in content` is true although the `<` in `content` is a stand-in.
A template never receives unescaped text from this module, so a missed case cannot create a marker.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame, operators

from tandem_core.model.checkpoint import Json
from tandem_core.model.escaping import Escaper, map_strings
from tandem_core.text.jinja import ChatEnvironment

Function = Callable[..., Any]


class _EscapedString(str):
    """Escaped text that is hashed and quoted like the real text, for dict keys and for repr()."""

    _escaper: Escaper

    @classmethod
    def of(cls, escaper: Escaper, text: str) -> Self:
        escaped = cls(escaper.escape(text))
        escaped._escaper = escaper
        return escaped

    def __hash__(self) -> int:
        return hash(self._escaper.unescape(str(self)))

    def __eq__(self, other: object) -> bool:
        unescape = self._escaper.unescape
        return isinstance(other, str) and unescape(str(self)) == unescape(str(other))

    def __repr__(self) -> str:
        return self._escaper.escape(repr(self._escaper.unescape(str(self))))


class _CodeGenerator(CodeGenerator):
    """Compiles `a in b` to `unescape(a) in unescape(b)`. The sandbox has no hook for that."""

    def visit_Compare(self, node: nodes.Compare, frame: Frame) -> None:
        self.write("(environment.unescape(")
        self.visit(node.expr, frame)
        for operand in node.ops:
            self.write(f") {operators[operand.op]} environment.unescape(")
            self.visit(operand.expr, frame)
        self.write("))")


class EscapedTextEnvironment(ChatEnvironment):
    code_generator_class = _CodeGenerator

    def __init__(self, constants: Json, escaper: Escaper) -> None:
        super().__init__(constants)
        self._escaper = escaper
        self.filters = {name: self._wrap_filter(each) for name, each in self.filters.items()}
        for name in ("in", "==", "eq", "equalto", "!=", "ne"):
            self.tests[name] = self._wrap_test(self.tests[name])

    def escape(self, value: Any) -> Any:
        return map_strings(functools.partial(_EscapedString.of, self._escaper), value)

    def unescape(self, value: Any) -> Any:
        return map_strings(self._escaper.unescape, value)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Wraps the methods of strings, such as `split`."""
        value = super().getattr(obj, attribute)
        if not (isinstance(obj, str) and inspect.isbuiltin(value)):
            return value

        def method(text: str, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(text, attribute)(*args, **kwargs)

        return lambda *args, **kwargs: self._apply(method, obj, args, kwargs)

    def _wrap_filter(self, function: Function) -> Function:
        # Jinja passes its own context to some filters, before the value.
        skipped = 1 if hasattr(function, "jinja_pass_arg") else 0

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            operation = functools.partial(function, *args[:skipped])
            return self._apply(operation, args[skipped], args[skipped + 1 :], kwargs)

        return wrapper

    def _wrap_test(self, function: Any) -> Function:
        return lambda *args: function(*self.unescape(args))

    def _apply(self, operation: Function, text: Any, args: tuple[Any, ...], kwargs: Json) -> Any:
        """Returns what a filter or method gives for the real text, with the user's part escaped."""
        # An iterator can be read only once, so an operation that takes one is not repeated.
        if not isinstance(text, str) or any(isinstance(arg, Iterator) for arg in args):
            return operation(text, *args, **kwargs)
        expected = operation(self.unescape(text), *self.unescape(args), **self.unescape(kwargs))
        if isinstance(expected, int | float):
            return expected

        result = operation(text, *args, **kwargs)
        if not isinstance(expected, str | list | tuple) or self.unescape(result) == expected:
            return result

        # Retry with escaped arguments, so that a search such as split("<") finds its match.
        # Escape the new text of a `replace` too. Otherwise a user could trigger a replacement
        # that inserts a marker.
        if args and isinstance(args[0], str):
            text = text.replace(args[0], self.escape(args[0]))
        kwargs = {name: self.escape(value) for name, value in kwargs.items()}
        result = operation(text, *self.escape(args), **kwargs)
        if self.unescape(result) == expected:
            return result

        # It is not known which characters are the user's, so all are treated as the user's.
        return self.escape(expected)
