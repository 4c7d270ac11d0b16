"""Holding an answer to a JSON Schema, by ruling out the tokens that could not continue it."""

import asyncio
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.model.reasoning import Phase, Reasoning
from tandem_core.model.template import end_token_ids
from tandem_core.model.tokenizer import Tokenizer
from tandem_core.runtime.deadlines import time_limit

# Free to choose its white space, a model can write nothing else until max_tokens.
_FIXED_SPACING: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
# Room for the markers and the line breaks that a model puts around its reasoning.
_MAX_LEAD_IN = 4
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


class _Tokens:
    """The model's tokens, in the form that llguidance takes a tokenizer in."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: int) -> None:
        self._tokenizer = tokenizer = Tokenizer(checkpoint)
        self.reasoning = Reasoning.of(checkpoint, tokenizer)
        self.ends = end_token_ids(checkpoint, tokenizer)
        if not self.ends:
            raise _unusable("the model's configs name no token that ends its turn")
        self.bos_token_id, self.eos_token_id = None, self.ends[0]
        self.tokens = [tokenizer.piece(at) for at in range(vocabulary)]
        self.blanks = [at for at, piece in enumerate(self.tokens) if piece.isspace()]
        self.special_token_ids = [at for at in tokenizer.markers.values() if at < vocabulary]
        self.compiled = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(self), eos_token=self.ends
        )

    def __call__(self, text: str) -> list[int]:
        """How the model would spell text that a schema leaves it no choice about.

        llguidance tries bytes first, and gives strings once that has raised.
        """
        token_ids = self._tokenizer.encode(self._tokenizer.escape(text))
        if self._tokenizer.decode(token_ids, skip_special_tokens=False) == text:
            return token_ids
        return self.compiled.greedy_tokenize(text)  # The tokenizer added a space, or normalised.


class _GrammarAfterReasoning(Grammar):
    """Leaves a thinking model free until its answer begins."""

    def __init__(
        self, matcher: llguidance.LLMatcher, tokens: _Tokens, reasoning: Reasoning, phase: Phase
    ) -> None:
        super().__init__(matcher, len(tokens.tokens))
        self._tokens = tokens
        self._reasoning = reasoning
        self._phase = phase
        self._lead_in: list[int] = []  # The tokens since the phase began, if it is a brief one.
        super().allowed()  # A schema that nothing matches is refused before any thinking.

    def allowed(self) -> NDArray[np.bool_]:
        if self._phase is Phase.THINKING:
            allowed = np.ones(self._vocabulary, np.bool_)
            allowed[self._tokens.ends] = False  # To end here would leave no JSON.
            return allowed
        allowed = super().allowed()
        if self._phase is not Phase.ANSWERING:
            allowed[self._tokens.blanks] = len(self._lead_in) < _MAX_LEAD_IN
            is_undecided = self._phase is Phase.UNDECIDED
            opener = self._reasoning.opener if is_undecided else self._reasoning.answer_opener
            if opener is not None and opener not in self._lead_in:
                allowed[opener] = True
        return allowed

    def advance(self, token_ids: Iterable[int]) -> None:
        upcoming = iter(token_ids)
        if self._phase is Phase.ANSWERING:
            return super().advance(upcoming)
        for token_id in upcoming:
            before, self._phase = self._phase, self._reasoning.phase_after(self._phase, token_id)
            if self._phase is Phase.ANSWERING:
                return super().advance([token_id, *upcoming])
            self._lead_in = [token_id] if before is Phase.THINKING else [*self._lead_in, token_id]
        return None


class Grammars:
    def __init__(self, checkpoint: Checkpoint, vocabulary: int) -> None:
        self._checkpoint = checkpoint
        self._vocabulary = vocabulary
        self._compilers = ThreadPoolExecutor(4, "grammar")
        self._loading = threading.Lock()
        self._tokens: _Tokens | None = None

    async def compile(
        self, json_schema: str, prompt: Sequence[int], answer_so_far: Iterable[int]
    ) -> Grammar:
        usual = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            compiling = self._compilers.submit(self._compile, json_schema, prompt, answer_so_far)
        finally:
            threading.stack_size(usual)
        async with time_limit(_COMPILE_TIMEOUT_S, "The JSON schema was still compiling"):
            return await asyncio.wrap_future(compiling)

    def _compile(
        self, json_schema: str, prompt: Sequence[int], answer_so_far: Iterable[int]
    ) -> Grammar:
        try:
            source = llguidance.LLMatcher.grammar_from_json_schema(json_schema, _FIXED_SPACING)
        except ValueError as error:
            raise _unusable(str(error)) from None
        tokens = self._loaded()
        matcher = llguidance.LLMatcher(tokens.compiled, source, log_level=0, limits=_LIMITS)
        if reasoning := tokens.reasoning:
            phase = reasoning.phase_after_prompt(prompt)
            grammar: Grammar = _GrammarAfterReasoning(matcher, tokens, reasoning, phase)
        else:
            grammar = Grammar(matcher, self._vocabulary)
        grammar.advance(answer_so_far)
        return grammar

    def _loaded(self) -> _Tokens:
        with self._loading:  # At first use, since many servers never get a schema.
            self._tokens = self._tokens or _Tokens(self._checkpoint, self._vocabulary)
            return self._tokens


def _unusable(reason: str) -> InvalidRequest:
    reason = reason.replace("<non-verbose/>", "").replace("NoExtensionBias", "nothing matches it")
    return InvalidRequest(
        f"The JSON schema cannot be enforced: {reason.strip()[:500]}", param="response_format"
    )
