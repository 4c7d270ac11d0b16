"""The decoder's Prometheus metrics."""

from tandem_compute import usage
from tandem_core.runtime.health import Health
from tandem_core.telemetry.metrics import ERROR_CODES, Metrics
from tandem_decoder.engine.engine import Engine
from tandem_decoder.scheduling.block_pool import BlockPool
from tandem_decoder.service.embedding_memory import EmbeddingMemory

ALL = Metrics("decoder")
ERRORS = ALL.counter("errors", "Calls that failed or were refused.", code=ERROR_CODES)
_PROMPT_TOKENS = ALL.counter(
    "prompt_tokens", "Prompt tokens, by where they came from.", source=("cache", "computed")
)


def count_prompt(tokens: int, cached: int) -> None:
    _PROMPT_TOKENS.labels("cache").inc(cached)
    _PROMPT_TOKENS.labels("computed").inc(tokens - cached)


def register(health: Health, engine: Engine, memory: EmbeddingMemory) -> None:
    scheduler, pool = engine.scheduler, engine.scheduler.pool
    ALL.gauge(
        "queued_tokens",
        "Prompt tokens that wait for this decoder, and not for an encoder.",
        lambda: scheduler.queued_tokens,
    )
    ALL.gauge("open_requests", "Requests in any stage.", lambda: health.open_calls)
    ALL.gauge(
        "scheduled_requests",
        "Requests that have their embeddings.",
        lambda: {"waiting": len(scheduler.waiting), "running": len(scheduler.running)},
        "state",
    )
    ALL.gauge(
        "kv_blocks",
        "Blocks of the KV cache. Cached ones are free too.",
        lambda: _counts(pool),
        "state",
    )
    ALL.gauge(
        "state_slots",
        "Slots for recurrent states. Cached ones are free too.",
        lambda: _counts(scheduler.caches.states),
        "state",
    )
    ALL.gauge("embedding_bytes", "Bytes used of --embedding-budget-gb.", lambda: memory.reserved)
    ALL.gauge("memory_bytes", "The process's memory.", usage.readings, "kind")
    ALL.total("generated_tokens", "Tokens generated.", lambda: engine.generated_tokens)
    ALL.total("preemptions", "Preemptions for lack of blocks.", lambda: scheduler.preemptions)
    ALL.total("busy_seconds", "Time spent in steps.", lambda: engine.busy_s)
    ALL.total("progress", "Rises with each layer that is run.", lambda: engine.progress.ticks)
    health.metrics = ALL.text


def _counts(pool: BlockPool) -> dict[str, int]:
    return {
        "held": len(pool.ref_counts),
        "cached": len(pool.cached_blocks),
        "blank": len(pool.free_blocks),
    }
