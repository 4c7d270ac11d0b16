"""A request's media, planned by an encoder and pinned there while the decoder may need it."""

from contextlib import aclosing
from typing import Any, Self

from tandem_core import contract, rpc, uploads
from tandem_core.errors import ContractViolation, naming
from tandem_core.v1.encoder_pb2 import EncodeRequest, EncodeResponse, Offer, Plan
from tandem_core.v1.media_pb2 import Source, UploadChunk
from tandem_gateway.offer import OfferedMedia
from tandem_gateway.tiers import Tiers


class Lease:
    def __init__(self, tiers: Tiers, media: OfferedMedia) -> None:
        self.plan = Plan()
        self._tiers = tiers
        self._media = media
        self._call: Any = None

    @property
    def namespace(self) -> bytes:
        return self._media.offer.namespace

    def closed_copy(self) -> "Lease":
        copy = Lease(self._tiers, self._media)
        copy.plan = self.plan
        return copy

    async def open(self) -> None:
        """Plans the media, or plans it again. Its handles can be fetched until `close`."""
        self.close()
        if not self._media.offer.items:
            return
        self._call = self._tiers.encoder.Encode()
        with rpc.calling(self._tiers.encoder_name):
            plan = await self._negotiate()
        _check_plan(plan, self._media.offer)
        if self.plan.layouts and self.plan.layouts != plan.layouts:
            raise ContractViolation("Planned a second time, the media has another layout.")
        self.plan = plan

    def close(self) -> None:
        if self._call:
            self._call.cancel()
            self._call = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _negotiate(self) -> Plan:
        await uploads.write_quietly(self._call, EncodeRequest(offer=self._media.offer))
        while isinstance(reply := await self._call.read(), EncodeResponse):
            if not reply.HasField("upload"):
                return reply.plan
            with naming(_name_of(reply.upload.source, self._media.offer)):
                await self._upload(reply.upload.source)
        return Plan()

    async def _upload(self, source: Source) -> None:
        async with aclosing(self._media.read_source(source)) as chunks:
            async for data in chunks:
                message = EncodeRequest(chunk=UploadChunk(data=data))
                if not await uploads.write_quietly(self._call, message):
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
