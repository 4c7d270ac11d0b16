"""One answer as it grows: the decoder's tokens in, the client's deltas out."""

from tandem_core.model.reasoning import Phase, Reasoning
from tandem_core.model.tokenizer import Tokenizer
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.decoder_pb2 import GeneratedToken, GenerateResponse
from tandem_core.v1.sampling_pb2 import (
    FINISH_REASON_STOP,
    FINISH_REASON_UNSPECIFIED,
    FinishReason,
)
from tandem_gateway.outputs.detokenizer import Detokenizer, StopStrings
from tandem_gateway.outputs.reasoning_parser import ReasoningParser


class Answer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        completion: pb.Completion,
        choice: int = 0,
        reasoning: Reasoning | None = None,
        phase: Phase = Phase.UNDECIDED,
    ) -> None:
        """A thinking model has a `reasoning`, and its prompt leaves it in some `phase`."""
        self.choice = choice
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED
        skip = completion.skip_special_tokens or not completion.HasField("skip_special_tokens")
        self._tokenizer = tokenizer
        self._text = Detokenizer(tokenizer, skip_special_tokens=skip)
        self._thoughts = reasoning and ReasoningParser(
            tokenizer, reasoning, phase, skip_special_tokens=skip
        )
        self._stops = StopStrings(list(completion.stop))
        self._min_tokens = completion.sampling.min_tokens
        self._has_text = False
        if completion.HasField("resume"):
            # Gone through again, which leaves held back just what the client has not been sent.
            received = completion.resume.answers[choice]
            tokens = (GeneratedToken(token_id=token_id) for token_id in received.token_ids)
            self.extend(GenerateResponse(tokens=tokens, finish_reason=received.finish_reason))

    @property
    def reasoning_tokens(self) -> int:
        return self._thoughts.token_count if self._thoughts else 0

    def extend(self, response: GenerateResponse) -> pb.Delta:
        delta = pb.Delta(choice=self.choice)
        for count, token in enumerate(response.tokens, start=1):
            self.token_ids.append(token.token_id)
            delta.token_ids.append(token.token_id)
            if token.HasField("logprob"):
                delta.logprobs.append(self._logprobs(token))
            is_last = count == len(response.tokens)
            if not (is_last and response.finish_reason == FINISH_REASON_STOP):
                self._write(token.token_id, delta)
            elif self._thoughts:
                self._thoughts.add_stop_token()
            if self._stops.found:
                break
        if response.finish_reason and not self._stops.found:
            delta.text += self._sendable(self._text.flush())
            delta.text += self._stops.held
            delta.reasoning_content += self._thoughts.flush() if self._thoughts else ""
        self.finish_reason = FINISH_REASON_STOP if self._stops.found else response.finish_reason
        delta.finish_reason = self.finish_reason
        return delta

    def _write(self, token_id: int, delta: pb.Delta) -> None:
        thought, is_answer = self._thoughts.add(token_id) if self._thoughts else ("", True)
        if thought:
            delta.reasoning_content += thought
        if is_answer:
            delta.text += self._sendable(self._text.add(token_id))

    def _sendable(self, text: str) -> str:
        if text and not self._has_text:
            # The space in "Assistant: Yes" is the template's, which puts it back in the next turn.
            # With it doubled there, that turn would miss the prefix cache.
            text, self._has_text = text.removeprefix(" "), True
        return text if len(self.token_ids) <= self._min_tokens else self._stops.let_through(text)

    def _logprobs(self, token: GeneratedToken) -> pb.TokenLogprobs:
        top = [self._scored(likely.token_id, likely.logprob) for likely in token.top_logprobs]
        return pb.TokenLogprobs(chosen=self._scored(token.token_id, token.logprob), top=top)

    def _scored(self, token_id: int, logprob: float) -> pb.ScoredToken:
        piece = self._tokenizer.piece(token_id)
        return pb.ScoredToken(token_id=token_id, piece=piece, logprob=logprob)
