"""The gateway's settings. Each field is a flag; see tandem_core.runtime.settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tandem_core.runtime.flags import AMOUNT, COUNT, PORT, SECONDS, Integer, JsonObject, setting
from tandem_core.runtime.settings import POOL_HELP, EncoderPoolSettings, SpoolSettings, TierSettings

MB = 10**6


@dataclass(frozen=True, kw_only=True)
class Settings(EncoderPoolSettings, SpoolSettings, TierSettings):
    # Declared again, so that `tandem serve` offers --host. It sets the other tiers' hosts itself.
    host: str = setting(str, TierSettings.host, "The address to listen on for HTTP and gRPC.")
    port: int = setting(PORT, 8000, "The HTTP port.")
    grpc_port: int = setting(PORT, 50051, "The gRPC port.")
    api_server_count: int = setting(
        Integer(1, 256), 1, "How many gateway processes share the two ports."
    )
    served_model_name: str | None = setting(
        str, None, "The model's name in the API. By default, MODEL."
    )
    served_model_aliases: str | None = setting(
        str, None, "Other names that requests may give for the model, with commas."
    )
    root_path: str | None = setting(
        str, None, "The path prefix behind a proxy, such as /vision. The proxy may remove it."
    )
    allowed_origins: str | None = setting(
        str, None, "Origins whose web pages may call the API (CORS), with commas, or *."
    )

    max_body_mb: float = setting(AMOUNT, 256, "The largest HTTP body, except for /v1/files.")
    max_inflight_mb: float = setting(
        AMOUNT, 1024, "The memory for open requests. Above it, requests get 429."
    )
    replica_wait: float = setting(
        SECONDS, 30, "Seconds that a request waits when a tier has no live replica."
    )
    files_gb: float = setting(AMOUNT, 8, "Disk space for /v1/files and for downloaded media.")
    files_ttl: float = setting(AMOUNT, 3600, "Seconds that a file is kept after its last use.")

    media_io_kwargs: Mapping[str, Any] | None = setting(
        JsonObject(), None, "The default for a request's media_io_kwargs."
    )
    mm_processor_kwargs: Mapping[str, Any] | None = setting(
        JsonObject(), None, "The default for a request's mm_processor_kwargs."
    )
    max_media_tokens: int | None = setting(
        COUNT, None, "Lower the resolution until a request's media fits in this many tokens."
    )
    max_images: int | None = setting(
        Integer(0), None, "The most images in one request. Each page of a document is one."
    )
    max_videos: int | None = setting(Integer(0), None, "The most videos in one request.")

    api_key: str | None = setting(
        str,
        None,
        "The accepted API keys, with commas. Prefer TANDEM_API_KEY, which `ps` does not show.",
        repr=False,
        rejects_empty=True,
    )
    api_key_labels: str | None = setting(
        str, None, "A name for each API key, for metrics and logs. By default key-1,key-2,..."
    )
    max_requests_per_key: int | None = setting(
        COUNT, None, "The most requests that one API key may have in flight."
    )
    max_tokens_per_minute: int | None = setting(
        COUNT, None, "The most prompt and answer tokens that one API key may use in a minute."
    )
    key_limits: Mapping[str, Any] | None = setting(
        JsonObject(),
        None,
        'Other limits for some keys: {"LABEL": {"requests": 8, "tokens_per_minute": 50000}}.',
    )
    ssl_certfile: str | None = setting(
        str, None, "A certificate chain (PEM), for TLS on HTTP and gRPC.", rejects_empty=True
    )
    ssl_keyfile: str | None = setting(str, None, "The private key, if not in --ssl-certfile.")

    allowed_media_domains: str | None = setting(
        str, None, "Hosts that media URLs may name: HOST[:PORT] or *.SUFFIX, with commas."
    )
    allowed_local_media_path: str | None = setting(
        str, None, "The folder that file: URLs may read from."
    )
    max_url_mb: float = setting(AMOUNT, 1024, "The most data to read from one request's URLs.")
    url_timeout: float = setting(SECONDS, 60, "Seconds to read all of one request's URLs.")

    tier_metrics: str | None = setting(
        str, None, "Other tiers' HOST:METRICS_PORT, to include in /metrics.", set_by_launcher=True
    )
    decoder: str = setting(
        str, "127.0.0.1:50053", f"The decoders' {POOL_HELP}", set_by_launcher=True
    )
