"""The encoder's settings. Each field is a flag; see tandem_core.runtime.settings."""

from dataclasses import dataclass

from tandem_core.api.media_options import (
    DEFAULT_FRAME_LIMIT,
    DEFAULT_PAGE_LIMIT,
    DEFAULT_PIXEL_LIMIT,
    DEFAULT_SIDE_LIMIT,
)
from tandem_core.runtime.flags import AMOUNT, COUNT, PORT, setting
from tandem_core.runtime.settings import ComputeSettings, SpoolSettings, TierSettings


@dataclass(frozen=True, kw_only=True)
class MediaLimitSettings:
    """`tandem ask`, `batch`, `bench` and `inspect` take these flags too."""

    max_media_pixels: int = setting(
        COUNT, DEFAULT_PIXEL_LIMIT, "The most pixels in an image or a frame."
    )
    max_media_side: int = setting(
        COUNT, DEFAULT_SIDE_LIMIT, "The most pixels along a side of an image or a frame."
    )
    max_media_pages: int = setting(
        COUNT, DEFAULT_PAGE_LIMIT, "The most pages of PDFs and TIFFs in one request."
    )
    max_media_frames: int = setting(
        COUNT, DEFAULT_FRAME_LIMIT, "The most frames sampled from one video."
    )
    media_timeout: float = setting(AMOUNT, 120, "Seconds to probe a file, or to decode 8 frames.")
    media_worker_gb: float | None = setting(
        AMOUNT,
        None,
        "The most memory for each process that decodes media. By default 6, and at most half of "
        "the container's limit. Linux only.",
    )


@dataclass(frozen=True, kw_only=True)
class Settings(MediaLimitSettings, ComputeSettings, SpoolSettings, TierSettings):
    port: int = setting(PORT, 50052, "The gRPC port.", set_by_launcher=True)
    embedding_cache_gb: float | None = setting(
        AMOUNT,
        None,
        "Memory for the encoder's embedding cache. By default 0.25, or up to 4 with a GPU.",
    )
    spool_gb: float = setting(AMOUNT, 16, "The encoder's disk space for uploaded media.")
    max_queued_tiles: int | None = setting(
        COUNT,
        None,
        "The most tiles and frames that may wait. Above it, new requests get 429. By default 1024, "
        "or 4096 with a GPU.",
    )
    media_workers: int | None = setting(
        COUNT,
        None,
        "The number of processes that decode media. By default 2 to 32, by the cores and memory.",
    )
    disable_fused_tower: bool = setting(
        bool, False, "On a GPU, run the tower on torch's ops alone, without Triton kernels."
    )
    max_media_items: int = setting(COUNT, 256, "The most images and videos in one request.")
    max_media_gb: float = setting(AMOUNT, 8, "The largest image or video file.")
