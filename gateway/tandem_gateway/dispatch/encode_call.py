"""A request's media, planned by an encoder and pinned there while the decoder may need it."""

from contextlib import ExitStack, aclosing
from typing import Any, Self

from tandem_core import contract
from tandem_core.errors import ContractViolation, Overloaded, Unavailable, naming
from tandem_core.rpc import uploads
from tandem_core.rpc.pool import Replica
from tandem_core.v1.encoder_pb2 import EncodeRequest, EncodeResponse, Offer, Plan
from tandem_core.v1.media_pb2 import Source, UploadChunk
from tandem_gateway.dispatch import routing
from tandem_gateway.dispatch.retry import RequestContext, RetryState
from tandem_gateway.media.items import OfferedMedia


class Lease:
    def __init__(self, journey: RequestContext, media: OfferedMedia) -> None:
        self.plan = Plan()
        self._journey = journey
        self._media = media
        self._encoder: Replica | None = None
        self._held = ExitStack()

    @property
    def offer(self) -> Offer:
        return self._media.offer

    def closed_copy(self) -> "Lease":
        copy = Lease(self._journey, self._media)
        copy.plan = self.plan
        return copy

    async def open(self, *, elsewhere: bool = False) -> None:
        """Plans the media, or plans it again. Its handles can be fetched until `close`."""
        if not self.offer.items:
            return
        leg = RetryState(self._journey, self._journey.tiers.encoders)
        if elsewhere and self._encoder:
            leg.avoid(self._encoder)
        while True:
            self.close()
            encoder = routing.encoder_for(routing.media_key(self.offer), await leg.candidates())
            try:
                plan = await self._plan_at(encoder)
                break
            except Overloaded as error:
                self.close()
                await leg.note_refusal(encoder, error, is_admitted=bool(self.plan.layouts))
            except Unavailable as error:
                self.close()
                leg.avoid(encoder)
                await leg.note_failover(error)
        _check_plan(plan, self.offer)
        if self.plan.layouts and self.plan.layouts != plan.layouts:
            raise ContractViolation("Planned a second time, the media has another layout.")
        self.plan, self._encoder, self.offer.is_admitted = plan, encoder, True

    def close(self) -> None:
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _plan_at(self, encoder: Replica) -> Plan:
        self._held.enter_context(encoder.counted())
        journey = self._journey
        with journey.record.span.call("plan", encoder.address) as span, encoder.calling():
            call = encoder.stub.Encode(timeout=journey.deadline.timeout, metadata=span.headers)
            self._held.callback(call.cancel)
            await uploads.write_quietly(call, EncodeRequest(offer=self.offer))
            while isinstance(reply := await call.read(), EncodeResponse):
                if not reply.HasField("upload"):
                    return reply.plan
                with naming(_name_of(reply.upload.source, self.offer)):
                    await self._upload(call, reply.upload.source)
        return Plan()

    async def _upload(self, call: Any, source: Source) -> None:
        async with aclosing(self._media.read_source(source)) as chunks:
            async for data in chunks:
                message = EncodeRequest(chunk=UploadChunk(data=data))
                if not await uploads.write_quietly(call, message):
                    return


def _name_of(source: Source, offer: Offer) -> str:
    for item in offer.items:
        if item.source == source:
            return item.name
    raise ContractViolation(f"The encoder asked for {source.digest.hex()}, which was not offered.")


def _check_plan(plan: Plan, offer: Offer) -> None:
    if len(plan.layouts) != len(offer.items):
        raise ContractViolation(
            f"The encoder sent {len(plan.layouts)} layouts for {len(offer.items)} media items."
        )
    for item, layout in zip(offer.items, plan.layouts, strict=True):
        with naming(item.name):
            if not (spans := contract.spans_of(layout)):
                raise ContractViolation("The layout has 0 spans, and needs at least 1.")
            for span in spans:
                contract.check_span(span)
