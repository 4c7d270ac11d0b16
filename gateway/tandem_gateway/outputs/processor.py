"""Turns the tokens of one choice into the deltas that the client receives."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from tandem_core.model.reasoning import Phase, Reasoning
from tandem_core.model.tokenizer import Tokenizer
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.decoder_pb2 import GeneratedToken, GenerateResponse
from tandem_core.v1.sampling_pb2 import FINISH_REASON_STOP, FINISH_REASON_UNSPECIFIED, FinishReason
from tandem_gateway.outputs.detokenizer import Detokenizer, StopChecker
from tandem_gateway.outputs.reasoning_parser import ReasoningParser
from tandem_gateway.telemetry.request_record import RequestRecord


class OutputProcessor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        completion: pb.Completion,
        choice: int = 0,
        reasoning: Reasoning | None = None,
        phase: Phase = Phase.UNDECIDED,
    ) -> None:
        """For a thinking model, `phase` says whether the prompt ends inside the reasoning."""
        self.choice = choice
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED
        skip = completion.skip_special_tokens or not completion.HasField("skip_special_tokens")
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip)
        self._parser = None
        if reasoning:
            self._parser = ReasoningParser(tokenizer, reasoning, phase, skip_special_tokens=skip)
        self._stops = StopChecker(list(completion.stop))
        self._min_tokens = completion.sampling.min_tokens
        self._has_text = False
        if completion.HasField("resume"):
            # Replay the tokens that the client has. This restores any text that was held back.
            received = completion.resume.answers[choice]
            tokens = (GeneratedToken(token_id=token_id) for token_id in received.token_ids)
            self.process(GenerateResponse(tokens=tokens, finish_reason=received.finish_reason))

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.token_count if self._parser else 0

    async def deltas(
        self, responses: AsyncGenerator[GenerateResponse, None], record: RequestRecord
    ) -> AsyncGenerator[pb.Delta, None]:
        """Closes `responses` at a stop string, which cancels the call to the decoder."""
        previous_at = 0.0
        async with aclosing(responses):
            async for response in responses:
                if not record.has_first_token:
                    record.note_first_token(response)
                delta = self.process(response)
                previous_at = record.note_delta(delta, previous_at)
                yield delta
                if self.finish_reason:
                    return

    def process(self, response: GenerateResponse) -> pb.Delta:
        delta = pb.Delta(choice=self.choice)
        for count, token in enumerate(response.tokens, start=1):
            self.token_ids.append(token.token_id)
            delta.token_ids.append(token.token_id)
            if token.HasField("logprob"):
                delta.logprobs.append(self._logprobs(token))
            is_last = count == len(response.tokens)
            is_stop_token = is_last and response.finish_reason == FINISH_REASON_STOP
            if not is_stop_token:
                self._add_text(token.token_id, delta)
            elif self._parser:
                self._parser.add_stop_token()
            if self._stops.found:
                break
        if response.finish_reason and not self._stops.found:
            delta.text += self._sendable(self._detokenizer.flush())
            delta.text += self._stops.held
            if self._parser:
                delta.reasoning_content += self._parser.flush()
        self.finish_reason = FINISH_REASON_STOP if self._stops.found else response.finish_reason
        delta.finish_reason = self.finish_reason
        return delta

    def _add_text(self, token_id: int, delta: pb.Delta) -> None:
        reasoning, is_answer = self._parser.add(token_id) if self._parser else ("", True)
        if reasoning:
            delta.reasoning_content += reasoning
        if is_answer:
            delta.text += self._sendable(self._detokenizer.add(token_id))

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
