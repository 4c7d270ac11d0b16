"""The contract's events as OpenAI's JSON."""

import time

from tandem_core.checkpoint import Json
from tandem_core.errors import TandemError
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.media_pb2 import MEDIA_KIND_VIDEO, MediaReport
from tandem_core.v1.sampling_pb2 import FINISH_REASON_STOP
from tandem_gateway.http.schema import ChatBody


def error_body(error: TandemError) -> Json:
    kind = "invalid_request_error" if error.http_status < 500 else "server_error"
    return {
        "error": {
            "message": str(error),
            "type": kind,
            "param": error.param or None,
            "code": error.code_name,
        }
    }


class Reply:
    """One answer, as a whole or in chunks."""

    def __init__(self, body: ChatBody, started: pb.Started) -> None:
        self._body = body
        self._started = started
        self._envelope = {
            "id": f"chatcmpl-{started.request_id}",
            "object": "chat.completion.chunk" if body.stream else "chat.completion",
            "created": int(time.time()),
            "model": started.model,
        }

    def whole(self, answer: pb.Delta, finished: pb.Finished) -> Json:
        message = {"role": "assistant", "content": answer.text}
        choice = self._choice(answer, message=message, finish_reason=_finish_reason(finished))
        totals = {"usage": _usage(finished.usage), "timings": _timings(finished)}
        return self._envelope | {"choices": [choice]} | self._prompt_facts() | totals

    def first_chunk(self) -> Json:
        choice = self._choice(pb.Delta(), delta={"role": "assistant", "content": ""})
        return self._envelope | {"choices": [choice]} | self._prompt_facts()

    def chunk(self, delta: pb.Delta) -> Json:
        return self._envelope | {"choices": [self._choice(delta, delta={"content": delta.text})]}

    def last_chunks(self, finished: pb.Finished) -> list[Json]:
        choice = self._choice(pb.Delta(), delta={}, finish_reason=_finish_reason(finished))
        chunks = [self._envelope | {"choices": [choice], "timings": _timings(finished)}]
        if self._body.stream_options.include_usage:
            chunks.append(self._envelope | {"choices": [], "usage": _usage(finished.usage)})
        return chunks

    def _prompt_facts(self) -> Json:
        facts: Json = {"media": [_media(report) for report in self._started.media]}
        if self._body.return_token_ids:
            facts["prompt_token_ids"] = list(self._started.prompt_token_ids)
        return facts

    def _choice(self, tokens: pb.Delta, /, **fields: object) -> Json:
        choice: Json = {"index": 0, "logprobs": None, "finish_reason": None, **fields}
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


def _scored(token: pb.ScoredToken) -> Json:
    text = token.piece.decode(errors="replace")
    return {"token": text, "logprob": token.logprob, "bytes": list(token.piece)}


def _finish_reason(finished: pb.Finished) -> str:
    return "stop" if finished.finish_reason == FINISH_REASON_STOP else "length"


def _media(report: MediaReport) -> Json:
    return {
        "kind": "video" if report.kind == MEDIA_KIND_VIDEO else "image",
        "tokens": report.tokens,
        "width": report.width,
        "height": report.height,
        "timestamps_s": list(report.timestamps_s),
    }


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
    }


def _timings(finished: pb.Finished) -> Json:
    names = finished.timings.DESCRIPTOR.fields_by_name
    return {name: round(getattr(finished.timings, name), 4) for name in names}
