"""The encoder's flags."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    model: str
    host: str
    port: int
    device: str
    dtype: str
    quantization: str | None
    kernels: str
    threads: int | None
    deterministic: bool
    embedding_cache_gb: float
    spool_gb: float
    spool_dir: str | None
    media_workers: int
    media_timeout: float
    max_media_items: int
    max_media_gb: float
    max_media_pixels: int
    max_media_frames: int
    max_queued_tiles: int
    replica_timeout: float
    tier_tls_dir: str | None
    tier_tls_name: str
