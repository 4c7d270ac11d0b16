"""The contract's events as OpenAI's JSON."""

import time
from collections.abc import Sequence

from tandem_core.api import reports
from tandem_core.model.checkpoint import Json
from tandem_core.v1 import gateway_pb2 as pb
from tandem_gateway.api.http.schema import ChatBody


def token_count(tokenized: pb.Tokenized) -> Json:
    return {
        "count": len(tokenized.token_ids),
        "max_model_len": tokenized.max_model_len,
        "media": list(map(reports.media, tokenized.media)),
        "tokens": list(tokenized.token_ids),
    }


class Reply:
    """A request's answers, as a whole or in chunks."""

    def __init__(self, body: ChatBody, started: pb.Started) -> None:
        self.choices = body.n
        self._body = body
        self._started = started
        self._endings: list[Json] = []
        self._envelope = {
            "id": f"chatcmpl-{started.request_id}",
            "object": "chat.completion.chunk" if body.stream else "chat.completion",
            "created": int(time.time()),
            "model": started.model,
            "system_fingerprint": started.fingerprint,
        }

    def whole(self, answers: Sequence[pb.Delta], finished: pb.Finished) -> Json:
        choices = [
            self._choice(
                answer,
                message={"role": "assistant", "content": answer.text} | _reasoning(answer),
                finish_reason=reports.FINISH_REASONS[answer.finish_reason],
            )
            for answer in answers
        ]
        totals = {"usage": _usage(finished.usage), "timings": reports.timings(finished.timings)}
        return self._envelope | {"choices": choices} | self._prompt_facts() | totals

    def first_chunks(self) -> list[Json]:
        first, *others = (
            self._chunk(pb.Delta(choice=choice), delta={"role": "assistant", "content": ""})
            for choice in range(self.choices)
        )
        return [first | self._prompt_facts(), *others]

    def chunks(self, delta: pb.Delta) -> list[Json]:
        # Some clients take any `content`, even an empty one, for the end of the reasoning.
        content = {"content": delta.text} if delta.text or not delta.reasoning_content else {}
        chunks = [self._chunk(delta, delta=_reasoning(delta) | content)]
        if reason := reports.FINISH_REASONS.get(delta.finish_reason):
            ending = self._chunk(pb.Delta(choice=delta.choice), delta={}, finish_reason=reason)
            self._endings.append(ending)
            if len(self._endings) < self.choices:  # The last one waits for the timings.
                chunks.append(ending)
        return chunks

    def last_chunks(self, finished: pb.Finished) -> list[Json]:
        chunks = [self._endings[-1] | {"timings": reports.timings(finished.timings)}]
        if self._body.stream_options.include_usage:
            chunks.append(self._envelope | {"choices": [], "usage": _usage(finished.usage)})
        return chunks

    def _prompt_facts(self) -> Json:
        facts: Json = {"media": list(map(reports.media, self._started.media))}
        if self._body.return_token_ids:
            facts["prompt_token_ids"] = list(self._started.prompt_token_ids)
        return facts

    def _chunk(self, tokens: pb.Delta, /, **fields: object) -> Json:
        return self._envelope | {"choices": [self._choice(tokens, **fields)]}

    def _choice(self, tokens: pb.Delta, /, **fields: object) -> Json:
        choice: Json = {"index": tokens.choice, "logprobs": None, "finish_reason": None, **fields}
        if tokens.logprobs:
            choice["logprobs"] = {
                "content": [
                    _scored(token.chosen) | {"top_logprobs": [_scored(top) for top in token.top]}
                    for token in tokens.logprobs
                ]
            }
        if self._body.return_token_ids:
            choice["token_ids"] = list(tokens.token_ids)
        return choice


def _reasoning(delta: pb.Delta) -> Json:
    return {"reasoning_content": delta.reasoning_content} if delta.reasoning_content else {}


def _scored(token: pb.ScoredToken) -> Json:
    text = token.piece.decode(errors="replace")
    return {"token": text, "logprob": token.logprob, "bytes": list(token.piece)}


def _usage(usage: pb.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "image_tokens": usage.image_tokens,
            "video_tokens": usage.video_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
