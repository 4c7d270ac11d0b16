"""What became of one request: its trace's root, its part in the metrics, and its log line."""

import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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
from tandem_core.v1.sampling_pb2 import Sampling, Timings
from tandem_gateway.telemetry import metrics, request_log
from tandem_gateway.telemetry.transcript import Transcript

Operation = Literal["chat", "tokenize"]

_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed")

current: ContextVar["RequestRecord"] = ContextVar("record")


@contextmanager
def recording(
    operation: Operation, protocol: Literal["http", "grpc"], headers: Iterable[Any] | None
) -> Iterator["RequestRecord"]:
    """Around all that a front does for a request, so that refusals are recorded too."""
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


def note_error(error: TandemError) -> None:
    """For an error that is answered, and so never raised as far as `recording`."""
    if record := current.get(None):
        record.note_error(error)


class RequestRecord:
    def __init__(self, operation: Operation, protocol: str, caller: TraceSpan) -> None:
        self.id = uuid.uuid4().hex
        self.span = caller.request(
            operation,
            {"gen_ai.operation.name": operation, "gen_ai.provider.name": "tandem"}
            | {"tandem.request_id": self.id, "tandem.protocol": protocol},
        )
        self.usage = pb.Usage()
        self.timings = Timings()
        self._transcript: Transcript | None = None
        self._operation = operation
        self._protocol = protocol
        self._arrived_at = time.perf_counter()
        self._received_at = 0.0  # When all of it had come, from which the API's timings count.
        self._ending: BaseException | None = GeneratorExit()  # Cancelled, unless told otherwise.
        self._failovers = 0
        self._retries = 0
        self._peaks = GenerateResponse()
        self._finish_reasons: list[str] = []

    def note_received(self, model_name: str, completion: pb.Completion) -> None:
        self._received_at = time.perf_counter()
        self.span.rename(f"{self._operation} {model_name}")
        self.span.set({"gen_ai.request.model": model_name, "gen_ai.response.id": self.id})
        self.span.set({"tandem.resumed": completion.HasField("resume")})
        self.span.child("receive", at=self._arrived_at).end()
        if self.span.is_recording and tracing.captures_content():
            self._transcript = Transcript(completion)

    def note_sampling(self, sampling: Sampling, choices: int) -> None:
        self.span.set({f"gen_ai.request.{name}": getattr(sampling, name) for name in _SAMPLING})
        self.span.set({"gen_ai.request.choice.count": choices})

    def note_first_token(self, response: GenerateResponse) -> None:
        self.timings.MergeFrom(response.timings)
        self.timings.first_token_s = time.perf_counter() - self._received_at
        self.usage.cached_tokens = response.cached_tokens
        metrics.FIRST_TOKEN_SECONDS.observe(self._receive_s + self.timings.first_token_s)

    def note_delta(self, delta: pb.Delta, last_at: float) -> float:
        """Returns the time, which is `last_at` for the same answer's next."""
        now, count = time.perf_counter(), len(delta.token_ids)
        self.usage.completion_tokens += count
        for _ in range(count if last_at else count - 1):
            metrics.BETWEEN_TOKENS_SECONDS.observe((now - (last_at or now)) / count)
        if self._transcript:
            self._transcript.add(delta)
        return now

    def note_peaks(self, response: GenerateResponse) -> None:
        self._peaks.encoder_peak.MergeFrom(response.encoder_peak)
        self._peaks.decoder_peak.MergeFrom(response.decoder_peak)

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
        self._ending = None
        self._finish_reasons = [reports.FINISH_REASONS[reason] for reason in finish_reasons]

    def note_error(self, error: BaseException) -> None:
        """A caller that leaves after the end, or after an error, changes nothing."""
        if tracing.code_of(error) != tracing.CANCELLED:
            self._ending = error

    def close(self) -> None:
        outcome = tracing.code_of(self._ending) if self._ending else "ok"
        if not self.timings.total_s:
            self._stop_clock()
        self._count(outcome)
        self._end_span()
        if request_log.is_on():
            request_log.write(self._line(outcome))
        self._ending = None  # Its traceback holds the request's frames, and they hold this.

    @property
    def _receive_s(self) -> float:
        return self._received_at - self._arrived_at

    def _stop_clock(self) -> None:
        now = time.perf_counter()
        self._received_at = self._received_at or now
        self.timings.total_s = now - self._received_at
        if self.timings.first_token_s:
            self.timings.decode_s = self.timings.total_s - self.timings.first_token_s

    def _count(self, outcome: str) -> None:
        metrics.REQUESTS.labels(outcome).inc()
        if not self.timings.first_token_s:
            return
        for kind in metrics.TOKEN_KINDS:
            metrics.TOKENS.labels(kind).inc(getattr(self.usage, f"{kind}_tokens"))
        if outcome == "ok":
            metrics.REQUEST_SECONDS.observe(self._receive_s + self.timings.total_s)
            metrics.STAGE_SECONDS.labels("receive").observe(self._receive_s)
            for stage in metrics.STAGES:
                metrics.STAGE_SECONDS.labels(stage).observe(getattr(self.timings, f"{stage}_s"))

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
        self.span.end(self._ending)

    def _line(self, outcome: str) -> Json:
        # The first token comes out of the prefill.
        decoded, decode_s = self.usage.completion_tokens - 1, self.timings.decode_s
        encoder, decoder = self._peaks.encoder_peak, self._peaks.decoder_peak
        peaks = {
            "gateway": memory.peak_resident_bytes(),
            "encoder": encoder.resident_bytes,
            "encoder_gpu": encoder.gpu_bytes,
            "decoder": decoder.resident_bytes,
            "decoder_gpu": decoder.gpu_bytes,
        }
        return {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "event": "request",
            "id": self.id,
            "trace_id": self.span.trace_id,
            "operation": self._operation,
            "protocol": self._protocol,
            "outcome": outcome,
            **{name: getattr(self.usage, name) for name in pb.Usage.DESCRIPTOR.fields_by_name},
            "tokens_per_s": round(decoded / decode_s, 2) if decoded > 0 and decode_s else None,
            "receive_s": round(self._receive_s, 4),
            **reports.timings(self.timings),
            "failovers": self._failovers,
            "retries": self._retries,
            "peak_memory_bytes": {name: size for name, size in peaks.items() if size},
        }
