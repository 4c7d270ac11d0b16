"""Checks an offer against the encoder's limits, before anything is uploaded."""

from tandem_core.contract import DIGEST_BYTES, GB
from tandem_core.errors import InvalidRequest, MediaTooLarge, naming_media_item
from tandem_core.v1.encoder_pb2 import Offer
from tandem_encoder.settings import Settings


def check_offer(offer: Offer, settings: Settings) -> None:
    if len(offer.items) > settings.max_media_items:
        raise MediaTooLarge(
            f"The request has {len(offer.items)} media items, over the limit of "
            f"{settings.max_media_items}. Send fewer, or raise --max-media-items."
        )
    max_bytes = int(settings.max_media_gb * GB)
    for item in offer.items:
        size, digest = item.source.size_bytes, item.source.digest
        with naming_media_item(item.name):
            if size > max_bytes:
                raise MediaTooLarge(
                    f"The file has {size:,} bytes, over the limit of {max_bytes:,}. "
                    "Send a smaller one, or raise --max-media-gb."
                )
            if len(digest) != DIGEST_BYTES:
                raise InvalidRequest(f"The digest has {len(digest)} bytes, and SHA-256 has 32.")
            if item.frame_sizes and sum(item.frame_sizes) != size:
                raise InvalidRequest(
                    f"frame_sizes add up to {sum(item.frame_sizes)}, not to the {size} bytes."
                )
