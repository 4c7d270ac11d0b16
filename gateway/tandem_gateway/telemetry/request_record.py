"""Collects the facts about one request, for its root trace span, the metrics and its log line."""

import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from tandem_core.api import reports
from tandem_core.errors import TandemError
from tandem_core.model.checkpoint import Json
from tandem_core.rpc.pool import Tier
from tandem_core.runtime import memory
from tandem_core.telemetry import tracing
from tandem_core.telemetry.tracing import TraceSpan
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.decoder_pb2 import GenerateResponse
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE, MEDIA_KIND_VIDEO, MediaReport
from tandem_core.v1.sampling_pb2 import FinishReason, Sampling, Timings
from tandem_gateway.telemetry import metrics, request_log
from tandem_gateway.telemetry.transcript import Transcript

Operation = Literal["chat", "tokenize"]

current: ContextVar["RequestRecord"] = ContextVar("record")


@contextmanager
def recording(
    operation: Operation, protocol: Literal["http", "grpc"], headers: Iterable[Any] | None
) -> Iterator["RequestRecord"]:
    """An API wraps all of its work on a request in this, so that refusals are recorded too."""
    record = RequestRecord(operation, protocol, TraceSpan.of_caller(headers))
    token = current.set(record)
    try:
        yield record
    except BaseException as error:
        record.note_error(error)
        raise
    finally:
        current.reset(token)
        record.close()


@dataclass
class TokenCounts:
    """Has the fields of `Usage` in gateway.proto."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    image_tokens: int = 0
    video_tokens: int = 0
    reasoning_tokens: int = 0


class RequestRecord:
    def __init__(self, operation: Operation, protocol: str, caller: TraceSpan) -> None:
        self.id = uuid.uuid4().hex
        self.response_id = self.id  # As the client gets it. An HTTP route adds its prefix.
        self.span = caller.request(
            operation,
            {"gen_ai.operation.name": operation, "gen_ai.provider.name": "tandem"}
            | {"tandem.request_id": self.id, "tandem.protocol": protocol},
        )
        self.usage = TokenCounts()
        self.key_label = ""  # Empty if the request has no valid API key.
        self.plan_s = 0.0
        self.has_first_token = False
        self._transcript: Transcript | None = None
        self._operation = operation
        self._protocol = protocol
        self._arrived_at = time.perf_counter()
        self._received_at = 0.0  # When the whole request had arrived. Timings count from here.
        self._first_token_s = 0.0
        self._total_s = 0.0
        self._decoder_timings = Timings()
        self._error: BaseException | None = GeneratorExit()  # The default outcome: "cancelled".
        self._failovers = 0
        self._retries = 0
        self._peak_bytes = dict.fromkeys(("encoder", "encoder_gpu", "decoder", "decoder_gpu"), 0)
        self._finish_reasons: list[str] = []

    def note_received(self, model_name: str, completion: pb.Completion) -> None:
        self._received_at = time.perf_counter()
        self.span.rename(f"{self._operation} {model_name}")
        self.span.set({"gen_ai.request.model": model_name, "gen_ai.response.id": self.response_id})
        self.span.set({"tandem.resumed": completion.HasField("resume")})
        self.span.child("receive", at=self._arrived_at).end()
        if self.span.is_recording and tracing.captures_content():
            self._transcript = Transcript(completion)

    def note_input(
        self, text_tokens: int, media: Sequence[MediaReport], sampling: Sampling, choices: int
    ) -> None:
        self.usage.prompt_tokens = text_tokens + sum(item.tokens for item in media)
        self.usage.image_tokens = sum(i.tokens for i in media if i.kind == MEDIA_KIND_IMAGE)
        self.usage.video_tokens = sum(i.tokens for i in media if i.kind == MEDIA_KIND_VIDEO)
        for name in ("max_tokens", "temperature", "top_p", "top_k", "seed"):
            if sampling.HasField(name):
                self.span.set({f"gen_ai.request.{name}": getattr(sampling, name)})
        self.span.set({"gen_ai.request.choice.count": choices})

    def note_first_token(self, response: GenerateResponse) -> None:
        self.has_first_token = True
        self._first_token_s = time.perf_counter() - self._received_at
        self._decoder_timings = response.timings
        self.usage.cached_tokens = response.cached_tokens
        metrics.FIRST_TOKEN_SECONDS.observe(self._receive_s + self._first_token_s)

    def note_delta(self, delta: pb.Delta, count: int, previous_at: float) -> float:
        """Returns the time. Pass it as `previous_at` with the next delta of the same choice."""
        now = time.perf_counter()
        self.usage.completion_tokens += count
        if previous_at:
            metrics.BETWEEN_TOKENS_SECONDS.observe((now - previous_at) / count, count)
        else:  # No gap comes before a choice's first token.
            metrics.BETWEEN_TOKENS_SECONDS.observe(0.0, count - 1)
        if self._transcript:
            self._transcript.add(delta)
        return now

    def note_peak_memory(self, response: GenerateResponse) -> None:
        for tier, peak in (("encoder", response.encoder_peak), ("decoder", response.decoder_peak)):
            for name, size in ((tier, peak.resident_bytes), (f"{tier}_gpu", peak.gpu_bytes)):
                if size:
                    self._peak_bytes[name] = size

    def note_failover(self, tier: Tier, error: TandemError) -> None:
        self._failovers += 1
        metrics.FAILOVERS.labels(tier).inc()
        self.span.event("failover", {"tandem.tier": tier, "error.type": error.code})

    def note_retry(self, tier: Tier, error: TandemError) -> None:
        self._retries += 1
        metrics.RETRIES.labels(tier).inc()
        self.span.event("retry", {"tandem.tier": tier, "error.type": error.code})

    def note_success(self, finish_reasons: Iterable[int] = ()) -> None:
        self._stop_clock()
        self._error = None
        self._finish_reasons = [reports.FINISH_REASONS[reason] for reason in finish_reasons]

    def note_error(self, error: BaseException) -> None:
        """A cancellation does not replace a success or an earlier error."""
        if tracing.code_of(error) != tracing.CANCELLED:
            self._error = error

    def finished(self, finish_reason: FinishReason.ValueType) -> pb.Finished:
        usage = pb.Usage(**vars(self.usage))
        return pb.Finished(finish_reason=finish_reason, usage=usage, timings=self._timings())

    def close(self) -> None:
        outcome = tracing.code_of(self._error) if self._error else "ok"
        if not self._total_s:
            self._stop_clock()
        timings = self._timings()
        self._update_metrics(outcome, timings)
        self._end_span()
        if request_log.is_on():
            request_log.write(self._log_line(outcome, timings))
        self._error = None  # Breaks a reference cycle: error, traceback, frames, this record.

    @property
    def _receive_s(self) -> float:
        return self._received_at - self._arrived_at

    def _stop_clock(self) -> None:
        now = time.perf_counter()
        self._received_at = self._received_at or now
        self._total_s = now - self._received_at

    def _timings(self) -> Timings:
        timings = Timings(plan_s=self.plan_s, total_s=self._total_s)
        if self.has_first_token:
            timings.MergeFrom(self._decoder_timings)
            timings.first_token_s = self._first_token_s
            timings.decode_s = self._total_s - self._first_token_s
        return timings

    def _update_metrics(self, outcome: str, timings: Timings) -> None:
        metrics.REQUESTS.labels(outcome).inc()
        if self.key_label:
            metrics.KEY_REQUESTS.labels(self.key_label, outcome).inc()
        if not self.has_first_token:
            return
        for kind in metrics.KEY_TOKEN_KINDS if self.key_label else ():
            count = getattr(self.usage, f"{kind}_tokens")
            metrics.KEY_TOKENS.labels(self.key_label, kind).inc(count)
        for kind in metrics.TOKEN_KINDS:
            metrics.TOKENS.labels(kind).inc(getattr(self.usage, f"{kind}_tokens"))
        if outcome == "ok":
            metrics.REQUEST_SECONDS.observe(self._receive_s + timings.total_s)
            metrics.STAGE_SECONDS.labels("receive").observe(self._receive_s)
            for stage in metrics.STAGES:
                metrics.STAGE_SECONDS.labels(stage).observe(getattr(timings, f"{stage}_s"))

    def _end_span(self) -> None:
        self.span.set(
            {
                "gen_ai.usage.input_tokens": self.usage.prompt_tokens,
                "gen_ai.usage.output_tokens": self.usage.completion_tokens,
                "gen_ai.usage.cache_read.input_tokens": self.usage.cached_tokens,
                "gen_ai.response.finish_reasons": self._finish_reasons,
                "tandem.image_tokens": self.usage.image_tokens,
                "tandem.video_tokens": self.usage.video_tokens,
                "tandem.failovers": self._failovers,
                "tandem.retries": self._retries,
            }
        )
        if self._transcript:
            self.span.set(self._transcript.attributes())
        self.span.end(self._error)

    def _log_line(self, outcome: str, timings: Timings) -> Json:
        # The first token comes from the prefill, so it does not count for the decode speed.
        decoded, decode_s = self.usage.completion_tokens - 1, timings.decode_s
        peaks = {"gateway": memory.peak_resident_bytes(), **self._peak_bytes}
        return {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "event": "request",
            "id": self.id,
            "trace_id": self.span.trace_id,
            "operation": self._operation,
            "protocol": self._protocol,
            "outcome": outcome,
            "key": self.key_label or None,
            **vars(self.usage),
            "tokens_per_s": round(decoded / decode_s, 2) if decoded > 0 and decode_s else None,
            "receive_s": round(self._receive_s, 4),
            **reports.timings(timings),
            "failovers": self._failovers,
            "retries": self._retries,
            "peak_memory_bytes": {name: size for name, size in peaks.items() if size},
        }
