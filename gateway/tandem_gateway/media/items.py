"""The media of a request, as it is offered to an encoder."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass

from tandem_core.api import media_options
from tandem_core.errors import InvalidRequest, naming
from tandem_core.rpc import uploads
from tandem_core.v1.encoder_pb2 import Offer, OfferedItem
from tandem_core.v1.gateway_pb2 import Completion, Media
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE, MEDIA_KIND_VIDEO, MediaKind, Source

ReadSource = Callable[[Source], AsyncGenerator[bytes, None]]


@dataclass(frozen=True, slots=True)
class OfferedMedia:
    offer: Offer
    read_source: ReadSource


async def offer_media(
    completion: Completion, defaults: Completion, request_id: str, ask_client: ReadSource
) -> OfferedMedia:
    """`defaults` holds the server's media options."""
    media_options.check(completion.image_options, MEDIA_KIND_IMAGE)
    media_options.check(completion.video_options, MEDIA_KIND_VIDEO)
    namespace = hashlib.sha256(completion.cache_salt.encode()).digest()
    offer = Offer(request_id=request_id, namespace=namespace)
    for layer in (defaults, completion):
        if layer.HasField("max_media_tokens"):
            if layer.max_media_tokens < 1:
                raise InvalidRequest(
                    f"max_media_tokens must be 1 or more, not {layer.max_media_tokens}.",
                    param="max_media_tokens",
                )
            offer.max_media_tokens = layer.max_media_tokens

    inline: dict[bytes, bytes] = {}
    for name, media in media_in(completion):
        with naming(name):
            item = _item(media, name, completion, defaults)
        if media.HasField("data"):
            data = media.data
            item.source.digest = (await asyncio.to_thread(hashlib.sha256, data)).digest()
            item.source.size_bytes = len(data)
            inline[item.source.digest] = data
        offer.items.append(item)

    async def read_inline(source: Source) -> AsyncGenerator[bytes, None]:
        for chunk in uploads.in_chunks(inline[source.digest]):
            yield chunk

    def read_source(source: Source) -> AsyncGenerator[bytes, None]:
        is_inline = source.digest in inline and len(inline[source.digest]) == source.size_bytes
        return read_inline(source) if is_inline else ask_client(source)

    return OfferedMedia(offer, read_source)


def media_in(completion: Completion) -> Iterator[tuple[str, Media]]:
    """Each with what errors call it."""
    for turn, message in enumerate(completion.messages):
        for place, part in enumerate(message.parts):
            if part.HasField("media"):
                yield part.media.name or f"messages[{turn}].parts[{place}]", part.media


def _item(media: Media, name: str, completion: Completion, defaults: Completion) -> OfferedItem:
    if media.WhichOneof("content") is None:
        raise InvalidRequest("The media has neither data nor a source.")
    if media.kind not in MediaKind.values():
        raise InvalidRequest(f"{media.kind} is not a kind of media.", param="kind")
    media_options.check(media.options, media.kind)
    own_image = media_options.only_for(MEDIA_KIND_IMAGE, media.options)
    own_video = media_options.only_for(MEDIA_KIND_VIDEO, media.options)
    item = OfferedItem(
        name=name, source=media.source, kind=media.kind, frame_sizes=media.frame_sizes
    )
    if media.kind != MEDIA_KIND_VIDEO:
        layers = defaults.image_options, completion.image_options, own_image
        item.image_options.CopyFrom(media_options.layered(layers))
    if media.kind != MEDIA_KIND_IMAGE:
        layers = defaults.video_options, completion.video_options, own_video
        item.video_options.CopyFrom(media_options.layered(layers))
    return item
