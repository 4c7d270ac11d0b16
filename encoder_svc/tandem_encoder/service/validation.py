"""Checks an offer against the encoder's limits, before anything is uploaded."""

from dataclasses import dataclass

from tandem_core import contract
from tandem_core.errors import InvalidRequest, MediaTooLarge, naming_media_item
from tandem_core.v1 import encoder_pb2 as pb


@dataclass(frozen=True, slots=True)
class OfferLimits:
    max_items: int
    max_item_bytes: int

    def check(self, offer: pb.Offer) -> None:
        if len(offer.items) > self.max_items:
            raise MediaTooLarge(
                f"The request has {len(offer.items)} media items, over the limit of "
                f"{self.max_items}. Send fewer, or raise --max-media-items."
            )
        for item in offer.items:
            size, digest = item.source.size_bytes, item.source.digest
            with naming_media_item(item.name):
                if size > self.max_item_bytes:
                    raise MediaTooLarge(
                        f"The file has {size:,} bytes, over the limit of {self.max_item_bytes:,}. "
                        "Send a smaller one, or raise --max-media-gb."
                    )
                if len(digest) != contract.DIGEST_BYTES:
                    raise InvalidRequest(f"The digest has {len(digest)} bytes, and SHA-256 has 32.")
                if item.frame_sizes and sum(item.frame_sizes) != size:
                    raise InvalidRequest(
                        f"frame_sizes add up to {sum(item.frame_sizes)}, not to the {size} bytes."
                    )
