"""What the gateway exports."""

from tandem_core.runtime import memory
from tandem_core.telemetry.metrics import ERROR_CODES, SECONDS, SHORT_SECONDS, Metrics
from tandem_gateway.admission import AdmissionController
from tandem_gateway.dispatch.replicas import ReplicaPools

TOKEN_KINDS = ("prompt", "cached", "image", "video", "completion")
STAGES = ("plan", "fetch", "media_decode", "tower", "queue", "prefill", "decode")
_TIERS = ("encoder", "decoder")

ALL = Metrics("gateway")
REQUESTS = ALL.counter(
    "requests", "Requests that have ended.", outcome=("ok", "cancelled", *ERROR_CODES)
)
TOKENS = ALL.counter("tokens", "Tokens of requests that had an answer begun.", kind=TOKEN_KINDS)
FAILOVERS = ALL.counter("failovers", "Times that a request lost a replica's work.", tier=_TIERS)
RETRIES = ALL.counter("retries", "Times that a request went on after a refusal.", tier=_TIERS)
DROPPED_LINES = ALL.counter("dropped_log_lines", "Lines that standard error did not take.")
FIRST_TOKEN_SECONDS = ALL.histogram("first_token_seconds", "Time to the first token.", SECONDS)
BETWEEN_TOKENS_SECONDS = ALL.histogram(
    "between_tokens_seconds", "Time between an answer's tokens.", SHORT_SECONDS
)
REQUEST_SECONDS = ALL.histogram("request_seconds", "Time to a whole answer.", SECONDS)
STAGE_SECONDS = ALL.histogram(
    "stage_seconds", "An answer's time in each stage.", SECONDS, stage=("receive", *STAGES)
)


def watch(admission: AdmissionController, tiers: ReplicaPools) -> None:
    """Pools change as they are read, so these are read on the event loop."""
    pools = tiers.encoders, tiers.decoders
    ALL.gauge("open_requests", "Requests that have not ended.", lambda: admission.health.open_calls)
    ALL.gauge(
        "in_flight_bytes", "What counts to --max-inflight-mb.", lambda: admission.in_flight.used
    )
    ALL.gauge(
        "open_calls",
        "This gateway's calls at each tier.",
        lambda: {pool.tier: sum(pool.calls().values()) for pool in pools},
        "tier",
    )
    ALL.gauge("replicas", "Replicas that serve this gateway's model.", tiers.counts, "tier")
    ALL.gauge("memory_bytes", "The process's memory.", memory.readings, "kind")
