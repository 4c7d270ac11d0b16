"""Converts the gateway's protobuf responses to the client's result types."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tandem.client import results
from tandem_core.api import reports
from tandem_core.errors import ContractViolation
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.media_pb2 import MediaReport


class BaseStream:
    """Collects a Chat call's responses into an Answer, for Stream and AsyncStream."""

    def __init__(self) -> None:
        self._started = pb.Started()
        self._deltas: defaultdict[int, list[results.Delta]] = defaultdict(list)
        self._finished: pb.Finished | None = None

    @property
    def media(self) -> tuple[results.MediaReport, ...]:
        """The size and token count of each media item. Available from the first delta on."""
        return _media(self._started.media)

    def _add(self, response: pb.ChatResponse) -> results.Delta | None:
        if response.HasField("delta"):
            delta = _delta(response.delta)
            self._deltas[delta.choice].append(delta)
            return delta
        if response.HasField("started"):
            self._started = response.started
        elif response.HasField("finished"):
            self._finished = response.finished
        return None

    def _check_finished(self) -> None:
        if self._finished is None:
            raise ContractViolation("The server ended the stream before the answer's end.")

    @property
    def answer(self) -> results.Answer:
        """The whole answer. Available once the stream has been read to its end."""
        if self._finished is None:
            raise RuntimeError("A stream has an answer only once it has been read to its end.")
        usage = self._finished.usage
        return results.Answer(
            choices=tuple(_choice(deltas) for _, deltas in sorted(self._deltas.items())),
            usage=results.Usage(**{name: getattr(usage, name) for name in results.Usage.__slots__}),
            media=self.media,
            timings=reports.timings(self._finished.timings),
            request_id=self._started.request_id,
            fingerprint=self._started.fingerprint,
        )


def model_info(described: pb.DescribeModelResponse) -> results.ModelInfo:
    return results.ModelInfo(
        name=described.name,
        max_model_len=described.max_model_len,
        fingerprint=described.fingerprint,
    )


def token_count(responses: Sequence[pb.TokenizeResponse]) -> results.TokenCount:
    if not responses:
        raise ContractViolation("The server ended the stream without a count.")
    tokenized = responses[-1].tokenized
    return results.TokenCount(
        count=len(tokenized.token_ids),
        max_model_len=tokenized.max_model_len,
        token_ids=tuple(tokenized.token_ids),
        media=_media(tokenized.media),
    )


def _media(items: Iterable[MediaReport]) -> tuple[results.MediaReport, ...]:
    return tuple(results.MediaReport(**reports.media(item)) for item in items)


def _delta(delta: pb.Delta) -> results.Delta:
    return results.Delta(
        text=delta.text,
        reasoning_content=delta.reasoning_content,
        choice=delta.choice,
        token_ids=tuple(delta.token_ids),
        logprobs=tuple(_logprob(token.chosen, token.top) for token in delta.logprobs),
        finish_reason=reports.FINISH_REASONS.get(delta.finish_reason),
        tool_calls=tuple(map(_tool_call_delta, delta.tool_calls)),
        warnings=tuple(delta.warnings),
    )


def _tool_call_delta(piece: pb.ToolCallDelta) -> results.ToolCallDelta:
    return results.ToolCallDelta(
        index=piece.index, id=piece.id, name=piece.name, arguments=piece.arguments
    )


def _tool_calls(deltas: Sequence[results.Delta]) -> Iterator[results.ToolCall]:
    pieces = (piece for delta in deltas for piece in delta.tool_calls)
    for _, (first, *others) in itertools.groupby(pieces, lambda piece: piece.index):
        arguments = first.arguments + "".join(piece.arguments for piece in others)
        yield results.ToolCall(id=first.id, name=first.name, arguments=arguments)


def _logprob(token: pb.ScoredToken, top: Iterable[pb.ScoredToken] = ()) -> results.Logprob:
    return results.Logprob(
        token_id=token.token_id,
        piece=token.piece,
        logprob=token.logprob,
        top=tuple(map(_logprob, top)),
    )


def _choice(deltas: Sequence[results.Delta]) -> results.Choice:
    if deltas[-1].finish_reason is None:
        raise ContractViolation("The server ended an answer without a finish reason.")
    return results.Choice(
        text="".join(delta.text for delta in deltas),
        reasoning_content="".join(delta.reasoning_content for delta in deltas),
        token_ids=tuple(token for delta in deltas for token in delta.token_ids),
        logprobs=tuple(token for delta in deltas for token in delta.logprobs),
        finish_reason=deltas[-1].finish_reason,
        tool_calls=tuple(_tool_calls(deltas)),
        warnings=deltas[-1].warnings,
    )
