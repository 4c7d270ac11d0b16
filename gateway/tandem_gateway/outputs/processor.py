"""Turns the tokens of one choice into the deltas that the client receives."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from tandem_core.text.reasoning import Phase, Reasoning
from tandem_core.text.tokenizer import Tokenizer
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.decoder_pb2 import GeneratedToken
from tandem_core.v1.sampling_pb2 import (
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    FINISH_REASON_UNSPECIFIED,
    FinishReason,
)
from tandem_gateway.dispatch.generate_reader import NewTokens
from tandem_gateway.outputs.detokenizer import Detokenizer, StopChecker
from tandem_gateway.outputs.reasoning_parser import ReasoningParser
from tandem_gateway.outputs.tool_parser import CallSyntax, ToolCallParser
from tandem_gateway.telemetry.request_record import RequestRecord


class OutputProcessor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        completion: pb.Completion,
        choice: int = 0,
        reasoning: Reasoning | None = None,
        phase: Phase = Phase.UNDECIDED,
        calls: CallSyntax | None = None,
    ) -> None:
        """For a thinking model, `phase` says whether the prompt ends inside the reasoning."""
        self.choice = choice
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED
        skip = completion.skip_special_tokens or not completion.HasField("skip_special_tokens")
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip)
        self._parser = None
        # A continued message has text already, so the white space that follows it is kept.
        self._has_text = completion.continue_final_message and phase is not Phase.THINKING
        if reasoning:
            self._parser = ReasoningParser(tokenizer, reasoning, phase, skip_special_tokens=skip)
            self._parser.has_text = completion.continue_final_message and phase is Phase.THINKING
        self._stops = StopChecker(list(completion.stop))
        self._calls = ToolCallParser(calls) if calls else None
        self._reads_each_token = bool(reasoning or completion.stop or calls)
        self._min_tokens = completion.sampling.min_tokens
        if completion.HasField("resume"):
            # Replay the tokens that the client has. This restores any text that was held back.
            received = completion.resume.answers[choice]
            reason = received.finish_reason
            reason = FINISH_REASON_STOP if reason == FINISH_REASON_TOOL_CALLS else reason
            self.process(received.token_ids, pb.Delta(), reason)

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.token_count if self._parser else 0

    async def deltas(
        self, tokens: AsyncGenerator[NewTokens, None], record: RequestRecord
    ) -> AsyncGenerator[pb.ChatResponse, None]:
        """Closes `tokens` at a stop string, which cancels the call to the decoder."""
        previous_at = 0.0
        async with aclosing(tokens):
            async for token_ids, response in tokens:
                event = pb.ChatResponse()  # Its delta is filled in place, because a copy is slow.
                delta = event.delta
                if response is None:
                    count = self.process(token_ids, delta)
                else:
                    if not record.has_first_token:
                        record.note_first_token(response)
                    count = self.process(token_ids, delta, response.finish_reason)
                    scored = [each for each in response.tokens[:count] if each.HasField("logprob")]
                    delta.logprobs.extend(map(self._logprobs, scored))
                previous_at = record.note_delta(delta, count, previous_at)
                yield event
                if self.finish_reason:
                    return

    def process(
        self,
        token_ids: Sequence[int],
        delta: pb.Delta,
        finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED,
    ) -> int:
        """Fills `delta`. Returns its number of tokens, which is less after a stop string."""
        start = len(self.token_ids)
        shown = token_ids[:-1] if finish_reason == FINISH_REASON_STOP else token_ids
        if self._reads_each_token:
            self._add_one_by_one(shown, delta)
        else:
            self.token_ids += shown
            delta.text = self._sendable(self._detokenizer.add(shown))
        if finish_reason and not self._stops.found:
            self._finish(token_ids[len(shown) :], delta)
            if finish_reason == FINISH_REASON_STOP and self._calls and self._calls.has_whole_calls:
                finish_reason = FINISH_REASON_TOOL_CALLS
        if finish_reason := FINISH_REASON_STOP if self._stops.found else finish_reason:
            self.finish_reason = delta.finish_reason = finish_reason
            if self._calls:
                delta.warnings.extend(self._calls.warnings)
        if self.choice:
            delta.choice = self.choice
        delta.token_ids.extend(self.token_ids[start:])
        return len(self.token_ids) - start

    def _add_one_by_one(self, token_ids: Sequence[int], delta: pb.Delta) -> None:
        text = reasoning = ""
        for token_id in token_ids:
            self.token_ids.append(token_id)
            thought, is_answer = self._parser.add(token_id) if self._parser else ("", True)
            reasoning += thought
            piece = self._detokenizer.add([token_id]) if is_answer else None
            if self._calls:
                piece = self._calls.add(token_id, piece, delta)
            if piece:
                text += self._sendable(piece)
            if self._stops.found:
                break
        delta.text, delta.reasoning_content = text, reasoning

    def _finish(self, stop_token: Sequence[int], delta: pb.Delta) -> None:
        """Counts the stop token, if there is one, and adds the text that was held back."""
        self.token_ids += stop_token
        held = self._detokenizer.flush()
        if self._calls:
            held = self._calls.flush(held)
        delta.text += self._sendable(held) + self._stops.held
        if self._parser:
            if stop_token:
                self._parser.add_stop_token()
            delta.reasoning_content += self._parser.flush()

    def _sendable(self, text: str) -> str:
        if text and not self._has_text:
            # In "Assistant: Yes" the space belongs to the chat template, which adds it again in
            # the next turn. Two spaces there would make that turn miss the prefix cache.
            text, self._has_text = text.removeprefix(" "), True
        if len(self.token_ids) <= self._min_tokens:
            return text
        return self._stops.add(text)

    def _logprobs(self, token: GeneratedToken) -> pb.TokenLogprobs:
        top = [self._scored(each.token_id, each.logprob) for each in token.top_logprobs]
        return pb.TokenLogprobs(chosen=self._scored(token.token_id, token.logprob), top=top)

    def _scored(self, token_id: int, logprob: float) -> pb.ScoredToken:
        piece = self._tokenizer.piece(token_id)
        return pb.ScoredToken(token_id=token_id, piece=piece, logprob=logprob)
