"""Collects a request's media items, each with the options that apply to it."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass

from tandem_core import contract
from tandem_core.api import media_options
from tandem_core.errors import InvalidRequest, MediaTooLarge, naming_media_item
from tandem_core.rpc import uploads
from tandem_core.v1.encoder_pb2 import OfferedItem
from tandem_core.v1.gateway_pb2 import Completion, Media
from tandem_core.v1.layout_pb2 import Layout
from tandem_core.v1.media_pb2 import (
    MEDIA_KIND_IMAGE,
    MEDIA_KIND_VIDEO,
    MediaKind,
    MediaOptions,
    MediaReport,
    Source,
)

# Yields a file's bytes. It is called only if the encoder does not have the file.
ReadSource = Callable[[Source], AsyncGenerator[bytes, None]]

_ITEMS_PER_TURN = 16


@dataclass(frozen=True, slots=True)
class MediaDefaults:
    """The server's options. A request's options override them, and an item's override both."""

    image_options: MediaOptions
    video_options: MediaOptions
    max_media_tokens: int | None
    # No request can override these.
    max_images: int | None = None
    max_videos: int | None = None

    def check_counts(self, items: Sequence[OfferedItem | Layout]) -> None:
        """An offered item may not tell its kind or its pages, so check its layout too."""
        for kind, name, limit in (
            (MEDIA_KIND_IMAGE, "images", self.max_images),
            (MEDIA_KIND_VIDEO, "videos", self.max_videos),
        ):
            if limit is None:
                continue
            count = sum(len(getattr(item, "pages", ())) or 1 for item in items if item.kind == kind)
            if count > limit:
                raise MediaTooLarge(
                    f"This server takes at most {limit} {name} in a request (--max-{name}), and "
                    f"this one has {count}.",
                    param="messages",
                )


@dataclass(frozen=True, slots=True)
class RequestMedia:
    """What an encoder needs to plan the media. `Offer` in encoder.proto describes the fields."""

    namespace: bytes
    items: Sequence[OfferedItem]
    max_media_tokens: int | None
    read_source: ReadSource
    text_tokens: int = 0
    answer_tokens: int = 0


async def collect_media(
    completion: Completion, defaults: MediaDefaults, read_other: ReadSource
) -> RequestMedia:
    """`read_other` reads the files whose bytes are not in the Completion itself."""
    media_options.check(completion.image_options, MEDIA_KIND_IMAGE)
    media_options.check(completion.video_options, MEDIA_KIND_VIDEO)
    limit = defaults.max_media_tokens
    if completion.HasField("max_media_tokens"):
        limit = completion.max_media_tokens
    if limit is not None and limit < 1:
        raise InvalidRequest(
            f"max_media_tokens must be 1 or more, not {limit}.", param="max_media_tokens"
        )

    items = []
    inline: dict[bytes, bytes] = {}  # By digest.
    for name, media in named_media(completion):
        with naming_media_item(name):
            item = _item(media, name, completion, defaults)
        if media.HasField("data"):
            data = media.data  # Each access to the field copies it.
            item.source.digest = (await asyncio.to_thread(hashlib.sha256, data)).digest()
            item.source.size_bytes = len(data)
            inline[item.source.digest] = data
        items.append(item)
        if len(items) % _ITEMS_PER_TURN == 0:
            await asyncio.sleep(0)  # Other requests run meanwhile.
    defaults.check_counts(items)

    async def read_inline(source: Source) -> AsyncGenerator[bytes, None]:
        for chunk in uploads.in_chunks(inline[source.digest]):
            yield chunk

    def read_source(source: Source) -> AsyncGenerator[bytes, None]:
        is_inline = source.digest in inline and len(inline[source.digest]) == source.size_bytes
        return read_inline(source) if is_inline else read_other(source)

    namespace = hashlib.sha256(completion.cache_salt.encode()).digest()
    return RequestMedia(namespace, items, limit, read_source)


def named_media(completion: Completion) -> Iterator[tuple[str, Media]]:
    """Yields each media item with the name that error messages use for it."""
    for turn, message in enumerate(completion.messages):
        for index, part in enumerate(message.parts):
            if part.HasField("media"):
                yield part.media.name or f"messages[{turn}].parts[{index}]", part.media


def report_of(layout: Layout) -> MediaReport:
    """Tells the client what the model saw of an item."""
    return MediaReport(
        kind=layout.kind,
        tokens=contract.rows_of(contract.spans_of(layout)),
        width=layout.width,
        height=layout.height,
        timestamps_s=layout.timestamps_s,
        duration_s=layout.duration_s if layout.HasField("duration_s") else None,
        warnings=layout.warnings,
        pages=[page.number for page in layout.pages],
        page_count=layout.page_count if layout.HasField("page_count") else None,
        computed_share=layout.computed_share if layout.HasField("computed_share") else None,
    )


def _item(media: Media, name: str, completion: Completion, defaults: MediaDefaults) -> OfferedItem:
    if media.WhichOneof("content") is None:
        raise InvalidRequest("The media has neither data nor a source.")
    if media.kind not in MediaKind.values():
        raise InvalidRequest(f"{media.kind} is not a kind of media.", param="kind")
    media_options.check(media.options, media.kind)
    item = OfferedItem(
        name=name, source=media.source, kind=media.kind, frame_sizes=media.frame_sizes
    )
    # An item of unknown kind gets both sets of options. The encoder finds the kind from the bytes.
    if media.kind != MEDIA_KIND_VIDEO:
        own = media_options.only_for(MEDIA_KIND_IMAGE, media.options)
        layers = defaults.image_options, completion.image_options, own
        item.image_options.CopyFrom(media_options.merge(layers))
    if media.kind != MEDIA_KIND_IMAGE:
        own = media_options.only_for(MEDIA_KIND_VIDEO, media.options)
        layers = defaults.video_options, completion.video_options, own
        item.video_options.CopyFrom(media_options.merge(layers))
        # The server's threshold is only for the videos that have reuse_still.
        has_own_threshold = any(layer.HasField("reuse_threshold") for layer in layers[1:])
        if not (item.video_options.reuse_still or has_own_threshold):
            item.video_options.ClearField("reuse_threshold")
    return item
