"""The gateway's flags."""

from dataclasses import dataclass, field

from tandem_core.model.checkpoint import Json


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    model: str
    served_model_name: str | None
    host: str
    port: int
    grpc_port: int
    encoder: str
    decoder: str
    tier_metrics: str | None
    replica_timeout: float
    replica_wait: float
    api_key: str | None = field(repr=False)
    ssl_certfile: str | None
    ssl_keyfile: str | None
    tier_tls_dir: str | None
    tier_tls_name: str
    allowed_media_domains: str | None
    allowed_local_media_path: str | None
    max_url_mb: float
    url_timeout: float
    max_body_mb: float
    max_inflight_mb: float
    files_gb: float
    files_ttl: float
    spool_dir: str | None
    media_io_kwargs: Json | None
    mm_processor_kwargs: Json | None
    max_media_tokens: int | None
