"""Trace spans, and the W3C headers that carry them between processes.

Spans are passed as arguments, because a request moves between tasks, generators and threads. Times
come from `time.perf_counter`. An error message can quote a prompt or name a file, so a span gets
only the error's code, unless the operator has turned on content capture.
"""

import asyncio
import logging
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

import grpc
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tandem_core.errors import TandemError

CANCELLED = "cancelled"
CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

# W3C requires passing on headers of this length. Far longer ones overflow gRPC's metadata.
_LONGEST_HEADER = 512
_W3C = TraceContextTextMapPropagator()

Attributes = Mapping[str, Any]

# With the global tracer, FastAPI would add its own spans, which hold paths and error messages.
_tracer: trace.Tracer = trace.NoOpTracer()


def use(tracer: trace.Tracer) -> None:
    global _tracer
    _tracer = tracer


def keep_headers_out_of_logs() -> None:
    """OpenTelemetry logs a malformed tracestate header, and any caller can send one."""
    logging.getLogger("opentelemetry.trace.span").disabled = True


def captures_content() -> bool:
    return os.environ.get(CAPTURE_VARIABLE, "").lower() in ("true", "span_only", "span_and_event")


def code_of(error: BaseException) -> str:
    """The error's code. There are only a few codes, so it is safe as a metric's label."""
    if isinstance(error, asyncio.CancelledError | GeneratorExit | grpc.aio.InternalError):
        return CANCELLED
    return (error if isinstance(error, TandemError) else TandemError("")).code


class TraceSpan:
    """As a context manager, the span ends with the block, and records any error raised in it."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self._context = trace.set_span_in_context(span, Context())

    @classmethod
    def of_caller(cls, headers: Iterable[Any] | None) -> Self:
        """The caller's span, from HTTP headers or gRPC metadata. It is empty if they lack one."""
        ours = {
            name: value
            for name, value in headers or ()
            if name in _W3C.fields and len(value) <= _LONGEST_HEADER
        }
        return cls(trace.get_current_span(_W3C.extract(ours)))

    @classmethod
    def current(cls) -> Self:
        """The active span of the program that uses the Python client."""
        return cls(trace.get_current_span())

    @property
    def is_recording(self) -> bool:
        return self._span.is_recording()

    @property
    def trace_id(self) -> str | None:
        context = self._span.get_span_context()
        return trace.format_trace_id(context.trace_id) if context.is_valid else None

    @property
    def headers(self) -> tuple[tuple[str, str], ...]:
        """The metadata that makes this span the parent of an outgoing call's spans."""
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, self._context)
        return tuple(carrier.items())

    def request(self, name: str, attributes: Attributes) -> "TraceSpan":
        """Starts a request's root span. It begins a new trace if the caller has none."""
        return TraceSpan(_tracer.start_span(name, self._context, SpanKind.SERVER, attributes))

    def child(
        self,
        name: str,
        attributes: Attributes | None = None,
        *,
        kind: SpanKind = SpanKind.INTERNAL,
        at: float | None = None,
    ) -> "TraceSpan":
        context = self._span.get_span_context()
        if not context.is_valid:
            return self
        if context.is_remote and kind is SpanKind.INTERNAL:
            kind = SpanKind.SERVER
        span = _tracer.start_span(name, self._context, kind, attributes, start_time=_epoch_ns(at))
        return TraceSpan(span)

    def call(self, name: str, address: str) -> "TraceSpan":
        host, _, port = address.rpartition(":")
        peer = {"server.address": host.strip("[]"), "server.port": int(port)}
        return self.child(name, peer, kind=SpanKind.CLIENT)

    def rename(self, name: str) -> None:
        if self.is_recording:
            self._span.update_name(name)

    def set(self, attributes: Attributes) -> None:
        if self.is_recording:
            self._span.set_attributes(attributes)

    def event(self, name: str, attributes: Attributes) -> None:
        if self.is_recording:
            self._span.add_event(name, attributes)

    def end(self, error: BaseException | None = None, *, at: float | None = None) -> None:
        """Later calls do nothing."""
        if not self.is_recording:
            return
        if error and code_of(error) == CANCELLED:
            self.set({"tandem.cancelled": True})
        elif error:
            self.set({"error.type": code_of(error)})
            description = str(error) if captures_content() else code_of(error)
            self._span.set_status(StatusCode.ERROR, description.encode(errors="replace").decode())
        self._span.end(_epoch_ns(at))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)


def _epoch_ns(at: float | None) -> int | None:
    return None if at is None else time.time_ns() - int(1e9 * (time.perf_counter() - at))
