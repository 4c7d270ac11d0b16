"""The encoder's Prometheus metrics."""

from tandem_compute import usage
from tandem_core.runtime.health import Health
from tandem_core.telemetry.metrics import ERROR_CODES, Metrics
from tandem_encoder.storage.embedding_cache import EmbeddingCache
from tandem_encoder.storage.source_cache import SourceCache
from tandem_encoder.tower.pipeline import Pipeline

ALL = Metrics("encoder")
ERRORS = ALL.counter("errors", "Calls that failed or were refused.", code=ERROR_CODES)
EMBEDDINGS = ALL.counter(
    "embeddings",
    "Embeddings asked for, by where they were to come from.",
    source=("cache", "tower"),
)


def watch(
    health: Health, pipeline: Pipeline, embedding_cache: EmbeddingCache, source_cache: SourceCache
) -> None:
    ALL.gauge(
        "queued_tiles", "Tiles and frames that decoders wait for.", lambda: pipeline.queued_tiles
    )
    ALL.gauge("cache_bytes", "Bytes used of --embedding-cache-gb.", lambda: embedding_cache.used)
    ALL.gauge("spool_bytes", "Bytes used of --spool-gb.", lambda: source_cache.used)
    ALL.gauge("memory_bytes", "The process's memory.", usage.readings, "kind")
    ALL.total("busy_seconds", "Time spent in each stage.", lambda: pipeline.busy_s, "stage")
    ALL.total("progress", "Rises with each layer that is run.", lambda: pipeline.progress.ticks)
    health.metrics = ALL.text
