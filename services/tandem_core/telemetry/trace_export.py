"""Sends spans to the OTLP collector that the OTEL_* variables name. No request waits for it."""

import logging
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from tandem_core import __version__
from tandem_core.telemetry import tracing, variables

# With the default of 5 s, a replica that dies would lose its last spans, which matter most.
_EXPORT_EVERY_MS = 250
_LAST_EXPORT_S = 1.0

log = logging.getLogger(__name__)


@contextmanager
def exporting(tier: str) -> Iterator[None]:
    try:
        provider, exporter = _set_up(tier)
    except Exception:  # The SDK raises many types, and its errors may not name the variable.
        _remove_unusable_variables(tier)
        if not variables.ask_for_export():
            yield
            return
        provider, exporter = _set_up(tier)
    # OpenTelemetry's log is captured after the set-up, so that its warnings about settings show.
    logging.getLogger("opentelemetry").addHandler(exporter.warning)
    logging.getLogger("opentelemetry").propagate = False
    tracing.use(provider.get_tracer("tandem", __version__))
    try:
        yield
    finally:
        if not exporter.is_failing:
            last = threading.Thread(target=provider.force_flush, daemon=True)
            last.start()
            last.join(_LAST_EXPORT_S)


def _set_up(tier: str) -> tuple[TracerProvider, "_QuietExporter"]:
    delay_ms = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else _EXPORT_EVERY_MS
    provider = TracerProvider(resource=_resource(tier), shutdown_on_exit=False)
    exporter = _QuietExporter(_otlp_exporter())
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=delay_ms))
    return provider, exporter


def _remove_unusable_variables(tier: str) -> None:
    """Removes all variables, and puts back each one with which the set-up works."""
    removed = {name: os.environ.pop(name) for name in sorted(os.environ) if name[:5] == "OTEL_"}
    problems = {}
    # The second round is for a value that depends on another, as a batch's size does on a queue's.
    for name in [*removed, *removed]:
        if name not in os.environ:
            os.environ[name] = removed[name]
            try:
                _set_up(tier)[0].shutdown()
            except Exception as error:
                del os.environ[name]
                problems[name] = error
    for name in sorted(problems.keys() - os.environ.keys()):
        log.warning("Ignoring %s, which cannot be used: %r", name, problems[name])


def _otlp_exporter() -> SpanExporter:
    if variables.protocol() == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _resource(tier: str) -> Resource:
    ours: dict[str, str | int] = {
        "service.version": __version__,
        "host.name": socket.gethostname(),
        "process.pid": os.getpid(),
    }
    chosen = Resource(ours).merge(Resource.create({"tandem.tier": tier}))
    if str(chosen.attributes["service.name"]).startswith("unknown_service"):
        return chosen.merge(Resource({"service.name": f"tandem-{tier}"}))
    return chosen


class _LatestWarning(logging.Handler):
    """Keeps the exporter's latest warning. The exporter logs one at every retry."""

    message = "no reason given"

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("opentelemetry.exporter"):
            self.message = record.getMessage()


class _QuietExporter(SpanExporter):
    """Logs only when the collector is lost, and when it is back."""

    def __init__(self, exporter: SpanExporter) -> None:
        self.is_failing = False
        self.warning = _LatestWarning(logging.WARNING)
        self._exporter = exporter

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = self._exporter.export(spans)
        was_failing, self.is_failing = self.is_failing, result is not SpanExportResult.SUCCESS
        if self.is_failing and not was_failing:
            log.warning("Spans are dropped until the collector is back: %s", self.warning.message)
        elif was_failing and not self.is_failing:
            log.info("The collector takes spans again")
        return result
