"""Holding an answer to a JSON Schema, by ruling out the tokens that could not continue it."""

import asyncio
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from tandem_core import rpc
from tandem_core.checkpoint import Checkpoint
from tandem_core.errors import InvalidRequest

# Free to choose its white space, a model can write nothing else until max_tokens.
_FIXED_SPACING: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
_COMPILE_TIMEOUT_S = 60
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# The compiler recurses along a schema's references, and overflowing a stack ends the process.
# This holds the deepest schema that the contract's size limit allows. Only used pages cost memory.
_COMPILER_STACK_BYTES = 512 << 20


class Grammar:
    """One answer's place in its schema."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._check()

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(np.bool_)

    def advance(self, token_ids: Iterable[int]) -> None:
        self._matcher.consume_tokens(list(token_ids))
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unusable(self._matcher.get_error())


class Grammars:
    def __init__(self, checkpoint: Checkpoint, vocabulary: int) -> None:
        self._checkpoint = checkpoint
        self._vocabulary = vocabulary
        self._compilers = ThreadPoolExecutor(4, "grammar")
        self._loading = threading.Lock()
        self._tokenizer: llguidance.LLTokenizer | None = None

    async def compile(self, json_schema: str, answer_so_far: Iterable[int]) -> Grammar:
        usual = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            compiling = self._compilers.submit(self._compile, json_schema, answer_so_far)
        finally:
            threading.stack_size(usual)
        async with rpc.deadline(_COMPILE_TIMEOUT_S, "The JSON schema was still compiling"):
            return await asyncio.wrap_future(compiling)

    def _compile(self, json_schema: str, answer_so_far: Iterable[int]) -> Grammar:
        try:
            source = llguidance.LLMatcher.grammar_from_json_schema(json_schema, _FIXED_SPACING)
        except ValueError as error:
            raise _unusable(str(error)) from None
        matcher = llguidance.LLMatcher(self._loaded(), source, log_level=0, limits=_LIMITS)
        grammar = Grammar(matcher, self._vocabulary)
        grammar.advance(answer_so_far)
        return grammar

    def _loaded(self) -> llguidance.LLTokenizer:
        with self._loading:  # At first use, since many servers never get a schema.
            self._tokenizer = self._tokenizer or llguidance.LLTokenizer(
                (self._checkpoint.folder / "tokenizer.json").read_text(encoding="utf-8"),
                n_vocab=self._vocabulary,
                eos_token=self._checkpoint.end_token_ids,
            )
            return self._tokenizer


def _unusable(reason: str) -> InvalidRequest:
    reason = reason.replace("<non-verbose/>", "").replace("NoExtensionBias", "nothing matches it")
    return InvalidRequest(
        f"The JSON schema cannot be enforced: {reason.strip()[:500]}", param="response_format"
    )
