"""Structured output: masks the tokens that would make the output violate a schema or grammar."""

import asyncio
import re
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import llguidance
import numpy as np
from numpy.typing import NDArray

from tandem_core.contract import JSON_SPACING
from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.runtime.deadlines import time_limit
from tandem_core.runtime.fairness import FairSemaphore
from tandem_core.text.reasoning import Phase, Reasoning
from tandem_core.text.template import end_token_ids
from tandem_core.text.tokenizer import Tokenizer
from tandem_core.v1.decoder_pb2 import LarkGrammar

# How many markers and line breaks a model may put before or after its reasoning.
_MAX_LEAD_IN = 4
_COMPILE_TIMEOUT_S = 60
_LARK_ERROR = re.compile(r"at (?P<line>\d+)\(\d+\): (?P<cause>.*?)\n +\d+ \| ", re.DOTALL)
_COMPILERS, _SPARE_COMPILERS = 4, 4
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# The compiler recurses along a schema's references, and a stack overflow kills the process. This
# is enough for the deepest schema within MAX_SCHEMA_CHARACTERS. Unused pages take no memory.
_COMPILER_STACK_BYTES = 512 << 20


class Grammar:
    """Tracks how far one request's output has come in its schema."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int, param: str = "") -> None:
        self._param = param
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
            raise _schema_error(self._matcher.get_error(), self._param)


class _GrammarTokenizer:
    """The model's tokenizer, with the attributes that llguidance.TokenizerWrapper reads."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: int) -> None:
        self._tokenizer = tokenizer = Tokenizer(checkpoint)
        self.reasoning = Reasoning.of(checkpoint, tokenizer)
        self.end_token_ids = end_token_ids(checkpoint, tokenizer)
        if not self.end_token_ids:
            raise _schema_error("the model's configs name no token that ends its turn")
        self.bos_token_id, self.eos_token_id = None, self.end_token_ids[0]
        self.tokens = [tokenizer.piece(at) for at in range(vocabulary)]
        self.whitespace_ids = [at for at, piece in enumerate(self.tokens) if piece.isspace()]
        self.special_token_ids = [at for at in tokenizer.markers.values() if at < vocabulary]
        self.compiled = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(self), eos_token=self.end_token_ids
        )

    def __call__(self, text: str) -> list[int]:
        """Tokenizes text that the schema forces, as the model would write it.

        llguidance first calls this with bytes. That raises, and it then passes strings.
        """
        token_ids = self._tokenizer.encode(self._tokenizer.escape(text))
        if self._tokenizer.decode(token_ids, skip_special_tokens=False) == text:
            return token_ids
        return self.compiled.greedy_tokenize(text)  # The tokenizer added a space, or normalised.


class _GrammarAfterReasoning(Grammar):
    """Applies the schema only after a thinking model's reasoning."""

    def __init__(
        self,
        matcher: llguidance.LLMatcher,
        tokens: _GrammarTokenizer,
        prompt: Sequence[int],
        param: str,
    ) -> None:
        assert tokens.reasoning
        super().__init__(matcher, len(tokens.tokens), param)
        self._tokens = tokens
        self._reasoning = tokens.reasoning
        self._phase = tokens.reasoning.phase_after_prompt(prompt)
        self._lead_in: list[int] = []  # The tokens since the start, or since the reasoning ended.
        super().allowed()  # Refuses a schema that nothing matches, before the model reasons.

    def allowed(self) -> NDArray[np.bool_]:
        if self._phase is Phase.THINKING:
            allowed = np.ones(self._vocabulary, np.bool_)
            allowed[self._tokens.end_token_ids] = False  # Ending here would give no JSON.
            return allowed
        allowed = super().allowed()
        if self._phase is not Phase.ANSWERING:
            allowed[self._tokens.whitespace_ids] = len(self._lead_in) < _MAX_LEAD_IN
            is_undecided = self._phase is Phase.UNDECIDED
            opener = self._reasoning.start_id if is_undecided else self._reasoning.answer_start_id
            if opener is not None and opener not in self._lead_in:
                allowed[opener] = True
            if not allowed.any():
                reason = "a thinking model's answer cannot start with white space"
                raise _schema_error(reason, self._param)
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
    """Compiles JSON Schemas and Lark grammars in worker threads."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: int) -> None:
        self._checkpoint = checkpoint
        self._vocabulary = vocabulary
        self._compilers = ThreadPoolExecutor(_COMPILERS + _SPARE_COMPILERS, "grammar")
        self._turns = FairSemaphore(_COMPILERS, _SPARE_COMPILERS)
        self._loading = threading.Lock()
        self._tokens: _GrammarTokenizer | None = None

    async def compile(
        self, given: str | LarkGrammar, prompt: Sequence[int], answer_so_far: Iterable[int]
    ) -> Grammar:
        async with time_limit(_COMPILE_TIMEOUT_S, "The JSON schema was still compiling"):
            owner = await self._turns.acquire()
            previous_size = threading.stack_size(_COMPILER_STACK_BYTES)
            try:
                job = self._compilers.submit(self._compile, given, prompt, answer_so_far)
            except BaseException:
                self._turns.release(owner)
                raise
            finally:
                threading.stack_size(previous_size)
            # A thread cannot be stopped, so it keeps its turn even if the request is cancelled.
            compiling = asyncio.wrap_future(job)
            compiling.add_done_callback(lambda _: self._turns.release(owner))
            compiling.add_done_callback(asyncio.Future.exception)  # Nobody else may read it.
            return await asyncio.shield(compiling)

    def _compile(
        self, given: str | LarkGrammar, prompt: Sequence[int], answer_so_far: Iterable[int]
    ) -> Grammar:
        param = "" if isinstance(given, str) else given.param
        try:
            if isinstance(given, str):
                source = llguidance.LLMatcher.grammar_from_json_schema(given, JSON_SPACING)
            else:
                source = llguidance.LLMatcher.grammar_from_lark(given.source)
        except ValueError as error:
            raise _schema_error(str(error), param) from None
        with self._loading:  # Loaded at first use, because many servers never get a schema.
            if self._tokens is None:
                self._tokens = _GrammarTokenizer(self._checkpoint, self._vocabulary)
            tokens = self._tokens
        matcher = llguidance.LLMatcher(tokens.compiled, source, log_level=0, limits=_LIMITS)
        if tokens.reasoning and (isinstance(given, str) or not given.is_answer_begun):
            grammar: Grammar = _GrammarAfterReasoning(matcher, tokens, prompt, param)
        else:
            grammar = Grammar(matcher, self._vocabulary, param)
        grammar.advance(answer_so_far)
        return grammar


def _schema_error(reason: str, param: str = "") -> InvalidRequest:
    """`param` is set for a Lark grammar."""
    reason = reason.replace("<non-verbose/>", "").replace("NoExtensionBias", "nothing matches it")
    if param and (found := _LARK_ERROR.match(reason)):
        # The client did not write the grammar, so only the name of the rule is quoted.
        rule = re.search(rf"^ *{found['line']} \| ([\w-]+):", reason, re.MULTILINE)
        reason = f"in {rule[1]}, {found['cause']}" if rule else found["cause"]
    return InvalidRequest(
        f"{param or 'The JSON schema'} cannot be enforced: {reason.strip()[:500]}",
        param=param or "response_format",
    )
