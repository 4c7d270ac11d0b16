"""Spans, and the W3C headers that carry them between processes.

Spans are passed by hand, since a request moves among tasks, generators and threads. Their times
are `time.perf_counter`'s. Only Tandem's own words and numbers go into them, unless content is asked
for: an error's message can quote a prompt or name a file.
"""

import asyncio
import logging
import os
import time
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, Self

import grpc
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tandem_core.errors import TandemError

CANCELLED = "cancelled"
CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

# All that W3C asks to have passed on. Much more would overflow gRPC's metadata, and fail the call.
_LONGEST_HEADER = 512
_W3C = TraceContextTextMapPropagator()

Attributes = Mapping[str, Any]

# Not the global one, which would have FastAPI add spans with paths and messages in them.
_tracer: trace.Tracer = trace.NoOpTracer()


def use(tracer: trace.Tracer) -> None:
    global _tracer
    _tracer = tracer


def keep_headers_out_of_logs() -> None:
    """OpenTelemetry quotes a malformed tracestate, which any caller can send."""
    logging.getLogger("opentelemetry.trace.span").disabled = True


def captures_content() -> bool:
    return os.environ.get(CAPTURE_VARIABLE, "").lower() in ("true", "span_only", "span_and_event")


def code_of(error: BaseException) -> str:
    """One of a fixed set of words."""
    if isinstance(error, asyncio.CancelledError | GeneratorExit | grpc.aio.InternalError):
        return CANCELLED
    return (error if isinstance(error, TandemError) else TandemError("")).code


class TraceSpan:
    """As a context manager, it ends with whatever is raised inside."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self._context = trace.set_span_in_context(span, Context())

    @classmethod
    def of_caller(cls, headers: Iterable[Any] | None) -> Self:
        """From HTTP headers or gRPC metadata, as pairs. It is in no trace if they name none."""
        ours = {
            name: value
            for name, value in headers or ()
            if name in _W3C.fields and len(value) <= _LONGEST_HEADER
        }
        return cls(trace.get_current_span(_W3C.extract(ours)))

    @classmethod
    def current(cls) -> Self:
        """For a client, in a program that has its own spans."""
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
        """For a call whose spans belong under this one."""
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, self._context)
        return tuple(carrier.items())

    def request(self, name: str, attributes: Attributes) -> "TraceSpan":
        """A request's first span, which begins a trace if the caller has none."""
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
        kind = SpanKind.SERVER if context.is_remote and kind is SpanKind.INTERNAL else kind
        return TraceSpan(
            _tracer.start_span(name, self._context, kind, attributes, None, _epoch_ns(at))
        )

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
        """Only the first end counts."""
        if not self.is_recording:
            return
        if error and code_of(error) == CANCELLED:
            self.set({"tandem.cancelled": True})
        elif error:
            self.set({"error.type": code_of(error)})
            told = str(error) if captures_content() else code_of(error)
            self._span.set_status(StatusCode.ERROR, told.encode(errors="replace").decode())
        self._span.end(_epoch_ns(at))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.end(error)


def _epoch_ns(at: float | None) -> int | None:
    return None if at is None else time.time_ns() - int(1e9 * (time.perf_counter() - at))
