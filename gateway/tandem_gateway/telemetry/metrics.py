"""The gateway's Prometheus metrics."""

from collections.abc import Sequence

from tandem_core.rpc.pool import Pool
from tandem_core.runtime import memory
from tandem_core.telemetry.metrics import ERROR_CODES, SECONDS, SHORT_SECONDS, Metrics, Reading
from tandem_gateway.admission import AdmissionController, Ledger
from tandem_gateway.telemetry.bulk_histogram import BulkHistogram

TOKEN_KINDS = ("prompt", "cached", "image", "video", "completion")
STAGES = ("plan", "fetch", "media_decode", "tower", "queue", "prefill", "decode")
KEY_TOKEN_KINDS = ("prompt", "completion")
_TIERS = ("encoder", "decoder")

ALL = Metrics("gateway")
REQUESTS = ALL.counter(
    "requests", "Requests that have ended.", outcome=("ok", "cancelled", *ERROR_CODES)
)
TOKENS = ALL.counter("tokens", "Tokens of requests that got a first token.", kind=TOKEN_KINDS)
KEY_REQUESTS = ALL.counter("key_requests", "Each key's ended requests.", key=(), outcome=())
KEY_TOKENS = ALL.counter("key_tokens", "Each key's tokens.", key=(), kind=())
FAILOVERS = ALL.counter("failovers", "Times that a request lost a replica's work.", tier=_TIERS)
RETRIES = ALL.counter("retries", "Retries after a full replica refused.", tier=_TIERS)
DROPPED_LINES = ALL.counter("dropped_log_lines", "Request log lines that were not written.")
FIRST_TOKEN_SECONDS = ALL.histogram("first_token_seconds", "Time to the first token.", SECONDS)
BETWEEN_TOKENS_SECONDS = BulkHistogram(
    "tandem_gateway_between_tokens_seconds", "Time between an answer's tokens.", SHORT_SECONDS
)
ALL.registry.register(BETWEEN_TOKENS_SECONDS)
REQUEST_SECONDS = ALL.histogram("request_seconds", "Time to a whole answer.", SECONDS)
STAGE_SECONDS = ALL.histogram(
    "stage_seconds", "An answer's time in each stage.", SECONDS, stage=("receive", *STAGES)
)


def add_keys(labels: Sequence[str], ledger: Ledger) -> None:
    """The series of other outcomes appear at their first use, as there can be many keys."""
    for label in labels:
        for outcome in ("ok", "overloaded"):
            KEY_REQUESTS.labels(label, outcome)
        for kind in KEY_TOKEN_KINDS:
            KEY_TOKENS.labels(label, kind)
    ALL.gauge(
        "key_open_requests",
        "Each key's requests in flight.",
        lambda: {label: ledger.requests[label] for label in labels},
        "key",
    )


def add_gauges(admission: AdmissionController, pools: Sequence[Pool], replicas: Reading) -> None:
    """Collect these only on the event loop, because the pools are not thread-safe."""
    ALL.gauge("open_requests", "Requests that have not ended.", lambda: admission.health.open_calls)
    ALL.gauge(
        "in_flight_bytes", "Bytes used of --max-inflight-mb.", lambda: admission.ledger.total_bytes
    )
    ALL.gauge(
        "open_calls",
        "This gateway's calls at each tier.",
        lambda: {pool.tier: sum(pool.calls().values()) for pool in pools},
        "tier",
    )
    ALL.gauge("replicas", "Replicas that serve this gateway's model.", replicas, "tier")
    ALL.gauge("memory_bytes", "The process's memory.", memory.readings, "kind")
