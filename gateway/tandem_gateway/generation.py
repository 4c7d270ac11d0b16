"""One answer's tokens as an unbroken stream, however many calls that takes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from tandem_core.errors import EmbeddingGone
from tandem_core.v1.decoder_pb2 import GenerateRequest, GenerateResponse
from tandem_gateway.lease import Lease
from tandem_gateway.tiers import Tiers

_PLANS_WITHOUT_PROGRESS = 3


class Generation:
    def __init__(self, tiers: Tiers, request: GenerateRequest, choice: int, lease: Lease) -> None:
        self._tiers = tiers
        self._request = GenerateRequest(choice=choice)
        self._request.MergeFrom(request)
        self._lease = lease

    async def responses(self) -> AsyncGenerator[GenerateResponse, None]:
        request, fruitless_plans = self._request, 0
        with self._lease as lease:
            while True:
                request.encoder.CopyFrom(lease.plan.encoder)
                try:
                    async with aclosing(self._tiers.generate(request)) as responses:
                        async for response in responses:
                            lease.close()
                            request.resume_token_ids.extend(t.token_id for t in response.tokens)
                            fruitless_plans = 0
                            yield response
                    return
                except EmbeddingGone:
                    fruitless_plans += 1
                    if fruitless_plans == _PLANS_WITHOUT_PROGRESS:
                        raise
                await lease.open()
