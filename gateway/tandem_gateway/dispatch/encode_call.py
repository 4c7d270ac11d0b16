"""Calls Encoder.Encode, which plans a request's media. Retries on other encoders."""

from collections.abc import Sequence
from contextlib import ExitStack, aclosing
from typing import Any

from tandem_core import contract
from tandem_core.api import media_options, pages
from tandem_core.errors import (
    ContractViolation,
    InvalidMedia,
    InvalidRequest,
    Overloaded,
    Unavailable,
    naming_media_item,
)
from tandem_core.rpc import uploads
from tandem_core.rpc.pool import Replica
from tandem_core.v1.encoder_pb2 import EncodeRequest, EncodeResponse, Offer, OfferedItem, Plan
from tandem_core.v1.layout_pb2 import Layout, LayoutSegment
from tandem_core.v1.media_pb2 import MEDIA_KIND_VIDEO, Source, UploadChunk
from tandem_gateway.dispatch import routing
from tandem_gateway.dispatch.context import RequestContext
from tandem_gateway.dispatch.retry import RetryState
from tandem_gateway.media.items import RequestMedia

_READ_DIFFERENTLY = (
    "The encoder that read the media is gone. The others read it differently, as another release "
    "may. Send the request again."
)


class _EncoderTooOld(InvalidRequest):
    @classmethod
    def to_take(cls, option: str) -> "_EncoderTooOld":
        return cls(f"The encoder is too old to take {option}. Upgrade it.", param=option)


class EncodeCall:
    """The open stream is a lease: the encoder keeps the media for a decoder until `close`."""

    def __init__(
        self, context: RequestContext, media: RequestMedia, *, is_admitted: bool = False
    ) -> None:
        self.plan = Plan()
        self._context = context
        self._media = media
        self._is_admitted = is_admitted
        self._skips_verification = True
        self._encoder: Replica | None = None
        self._stream = ExitStack()

    def closed_copy(self) -> "EncodeCall":
        """Returns a call with the same plan, which can be opened and closed independently."""
        copy = EncodeCall(self._context, self._media, is_admitted=self._is_admitted)
        copy.plan, copy._skips_verification = self.plan, self._skips_verification
        return copy

    @property
    def has_video(self) -> bool:
        return any(layout.kind == MEDIA_KIND_VIDEO for layout in self.plan.layouts)

    def require_verification(self) -> None:
        """Forgets the plan. For the next one, the encoder decodes the frames to find damage."""
        self.plan, self._skips_verification = Plan(), False

    async def open(self, *, avoid_last_encoder: bool = False) -> Sequence[Layout]:
        """Returns a layout for each item. Call it again if the encoder has lost the media."""
        if not self._media.items:
            return []
        retry = RetryState(self._context, self._context.pools.encoders)
        if avoid_last_encoder and self._encoder:
            retry.avoid(self._encoder)
        while True:
            self.close()
            encoder = routing.encoder_for(routing.media_key(self._media), await retry.candidates())
            try:
                plan = await self._call(encoder)
                _check_plan(plan, self._media.items)
            except (InvalidRequest, InvalidMedia) as error:
                if not _is_from_older_encoder(error):
                    raise
                self.close()
                await retry.note_incapable(encoder, error)
            except Overloaded as error:
                self.close()
                await retry.note_refusal(encoder, error, is_admitted=self._encoder is not None)
            except Unavailable as error:
                self.close()
                retry.avoid(encoder)
                await retry.note_failover(error)
            else:
                if not self.plan.layouts or _prompt_of(plan) == _prompt_of(self.plan):
                    self.plan, self._encoder, self._is_admitted = plan, encoder, True
                    return plan.layouts
                self.close()
                await retry.note_incapable(encoder, Unavailable(_READ_DIFFERENTLY, retry_after_s=1))

    def close(self) -> None:
        self._stream.close()

    async def _call(self, encoder: Replica) -> Plan:
        context = self._context
        offer = Offer(
            request_id=context.record.id,
            tenant=context.tenant,
            namespace=self._media.namespace,
            items=self._media.items,
            max_media_tokens=self._media.max_media_tokens,
            max_model_len=context.model.max_model_len,
            is_admitted=self._is_admitted or context.is_resumed,
            is_resumed=context.is_resumed and not self._is_admitted,
            skips_verification=self._skips_verification,
            text_tokens=self._media.text_tokens,
            answer_tokens=self._media.answer_tokens,
        )
        self._stream.enter_context(encoder.counted())
        with context.record.span.call("plan", encoder.address) as span, encoder.calling():
            call = encoder.stub.Encode(timeout=context.deadline.timeout, metadata=span.headers)
            self._stream.callback(call.cancel)
            await uploads.write_quietly(call, EncodeRequest(offer=offer))
            while isinstance(response := await call.read(), EncodeResponse):
                if not response.HasField("upload"):
                    return response.plan
                with naming_media_item(_name_of(response.upload.source, self._media.items)):
                    await self._upload(call, response.upload.source)
        return Plan()

    async def _upload(self, call: Any, source: Source) -> None:
        async with aclosing(self._media.read_source(source)) as chunks:
            async for data in chunks:
                message = EncodeRequest(chunk=UploadChunk(data=data))
                if not await uploads.write_quietly(call, message):
                    return


def _prompt_of(plan: Plan) -> list[Sequence[LayoutSegment]]:
    """Leaves out the warnings, because two releases may warn of different things."""
    return [layout.segments for layout in plan.layouts]


def _name_of(source: Source, items: Sequence[OfferedItem]) -> str:
    for item in items:
        if item.source == source:
            return item.name
    raise ContractViolation(f"The encoder asked for {source.digest.hex()}, which was not offered.")


def _is_from_older_encoder(error: Exception) -> bool:
    """An encoder of a release without documents calls a PDF by this name as it refuses it."""
    return isinstance(error, _EncoderTooOld) or "is a PDF document, not a supported" in str(error)


def _check_plan(plan: Plan, items: Sequence[OfferedItem]) -> None:
    if len(plan.layouts) != len(items):
        raise ContractViolation(
            f"The encoder sent {len(plan.layouts)} layouts for {len(items)} media items."
        )
    for item, layout in zip(items, plan.layouts, strict=True):
        with naming_media_item(item.name):
            if not (spans := contract.spans_of(layout)):
                raise ContractViolation("The layout has 0 spans, and needs at least 1.")
            for span in spans:
                contract.check_span(span)
            if item.image_options.pages and not pages.was_heeded(layout):
                raise _EncoderTooOld.to_take("pages")
            if item.video_options.reuse_still and media_options.ignored_reuse(layout):
                raise _EncoderTooOld.to_take("reuse_still")
            has_edges = media_options.has_edges(item.image_options, item.video_options)
            if has_edges and not layout.knows_edges:
                raise _EncoderTooOld.to_take("size")
