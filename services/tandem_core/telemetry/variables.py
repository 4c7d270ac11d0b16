"""Reads the OTEL_* variables without OpenTelemetry's SDK, which is slow to import.

OpenTelemetry's specification says to warn of a value that cannot be used, and to go on without it.
"""

import logging
import os

_PROTOCOLS = ("http/protobuf", "grpc")
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_SUPPORTED = {
    "OTEL_TRACES_EXPORTER": ("otlp", "none"),
    # FastAPI imports the package that reads this, and the import fails for an unknown name.
    "OTEL_PROPAGATORS": ("tracecontext", "baggage"),
    **dict.fromkeys(_PROTOCOL_VARIABLES, _PROTOCOLS),
}
# These name plug-ins, and fail in the same way.
_PLUG_INS = [f"OTEL_PYTHON_{signal}_PROVIDER" for signal in ("TRACER", "METER", "LOGGER")]

log = logging.getLogger(__name__)


def remove_unsupported() -> None:
    """Call this before the tier's libraries are imported."""
    for name, supported in _SUPPORTED.items():
        given = os.environ.pop(name, "").lower().replace(",", " ").split()
        if unknown := [value for value in given if value not in supported]:
            log.warning(
                "Ignoring %s in %s, as Tandem has only %s",
                *(",".join(unknown), name, " and ".join(supported)),
            )
        if known := [value for value in given if value in supported]:
            os.environ[name] = ",".join(known)
    for name in _PLUG_INS:
        if os.environ.pop(name, ""):
            log.warning("Ignoring %s, as Tandem has its own provider", name)
    for name, value in list(os.environ.items()):  # The SDK reads a limit when it is imported.
        is_limit = name.startswith("OTEL_") and name.endswith("_LIMIT")
        if is_limit and value and not value.strip().isdecimal():
            log.warning("Ignoring %s, which is not a whole number", name)
            del os.environ[name]


def ask_for_export() -> bool:
    return (
        any(os.environ.get(f"OTEL_EXPORTER_OTLP_{kind}ENDPOINT") for kind in ("", "TRACES_"))
        and "none" not in os.environ.get("OTEL_TRACES_EXPORTER", "")
        and os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() != "true"
    )


def protocol() -> str:
    given = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), _PROTOCOLS[0])
    return given.partition(",")[0]
