"""Chooses the limits that no flag has set, from the machine's cores and memory."""

import logging
from dataclasses import dataclass
from typing import Self

from tandem_compute import capacity
from tandem_core.contract import GB
from tandem_core.runtime import cgroups
from tandem_encoder.settings import Settings

_MIN_WORKERS, _MAX_WORKERS = 2, 32
# A worker's process while it decodes a large photo, and its share of the pixels that wait.
_BYTES_PER_WORKER = GB // 2
_WORKERS_SHARE = 1 / 4  # Of the memory.
# The encoder's event loop, its tower's thread, and a gateway and a decoder on the same machine.
_CORES_BESIDE_WORKERS = 4
# A tower on a CPU needs the cores itself, and is far slower than a worker.
_CORES_PER_WORKER_WITHOUT_GPU = 16

_MIN_CACHE_GB, _MAX_CACHE_GB = 0.25, 4
_CACHE_SHARE = 1 / 32
_QUEUED_TILES_ON_CPU = 1024
_QUEUED_TILES_ON_GPU = 4096  # About 450 photos of 2,300 tokens.

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Limits:
    media_workers: int
    max_queued_tiles: int
    embedding_cache_gb: float

    @classmethod
    def choose(cls, settings: Settings, *, is_gpu: bool) -> Self:
        cores, memory = cgroups.usable_cores(), capacity.machine_bytes()
        if is_gpu:
            workers, tiles = cores - _CORES_BESIDE_WORKERS, _QUEUED_TILES_ON_GPU
            cache_gb = min(round(memory * _CACHE_SHARE / GB, 2), _MAX_CACHE_GB)
        else:
            workers, tiles = cores // _CORES_PER_WORKER_WITHOUT_GPU, _QUEUED_TILES_ON_CPU
            cache_gb = _MIN_CACHE_GB
        workers = min(workers, int(memory * _WORKERS_SHARE / _BYTES_PER_WORKER), _MAX_WORKERS)
        limits = cls(
            settings.media_workers or max(workers, _MIN_WORKERS),
            settings.max_queued_tiles or tiles,
            settings.embedding_cache_gb or max(cache_gb, _MIN_CACHE_GB),
        )
        log.info(
            "With %d cores and %.1f GB: --media-workers %d, --max-queued-tiles %d, "
            "--embedding-cache-gb %g",
            cores,
            memory / GB,
            limits.media_workers,
            limits.max_queued_tiles,
            limits.embedding_cache_gb,
        )
        return limits
