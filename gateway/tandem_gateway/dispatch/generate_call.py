"""One answer's tokens as an unbroken stream, however many replicas that takes."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from tandem_core import contract
from tandem_core.errors import (
    ContractViolation,
    CrashedReplica,
    EmbeddingGone,
    Overloaded,
    TandemError,
    Unavailable,
)
from tandem_core.rpc.connection_errors import is_crash
from tandem_core.rpc.notices import acknowledge
from tandem_core.rpc.pool import Replica
from tandem_core.rpc.status import translating_errors
from tandem_core.v1.decoder_pb2 import GenerateRequest, GenerateResponse, MatchPrefixRequest
from tandem_gateway.dispatch import routing
from tandem_gateway.dispatch.encode_call import Lease
from tandem_gateway.dispatch.retry import RequestContext, RetryState

# By how many decoders have died under a request. A trial must get past the point of the crash,
# which for a slow reader can lie far beyond its last token. Others pause meanwhile, so it starts
# short, and stays so for the second death, which a poisonous request's neighbours all see.
_SHORT_TRIAL_TOKENS = 8 + contract.MOST_HELD_TOKENS
_TRIAL_TOKENS = (_SHORT_TRIAL_TOKENS, _SHORT_TRIAL_TOKENS, 128, 2**31)
_MATCH_TIMEOUT_S = 1.0

log = logging.getLogger(__name__)


class Generation:
    def __init__(
        self, journey: RequestContext, request: GenerateRequest, lease: Lease, conversation: bytes
    ) -> None:
        """It keeps `request` up to date, so that any decoder can go on from it."""
        self._journey = journey
        self._request = request
        self._lease = lease
        self._conversation = conversation
        self._leg = RetryState(journey, journey.tiers.decoders)
        self._deaths_seen = 0
        self._fruitless_plans = 0
        self._has_crashed_an_encoder = False
        self._is_alone = False

    async def responses(self) -> AsyncGenerator[GenerateResponse, None]:
        with self._lease:
            while True:
                self._request.encoder.CopyFrom(self._lease.plan.encoder)
                decoder = await self._choose_decoder()
                try:
                    async with aclosing(self._responses_of(decoder)) as responses:
                        async for response in responses:
                            yield response
                    return
                except (CrashedReplica, EmbeddingGone, Overloaded, Unavailable) as error:
                    await self._recover(decoder, error)

    async def _choose_decoder(self) -> Replica:
        replicas = await self._leg.candidates()
        if len(replicas) == 1:
            return replicas[0]
        homes = routing.homes_of(self._conversation, replicas)
        length = contract.length_of(self._request.prompt)
        matches = await asyncio.gather(*map(self._cached_tokens, homes))
        # Asking took a moment, in which loads and members may have changed.
        replicas = await self._leg.candidates()
        return routing.decoder_for(replicas, dict(zip(homes, matches, strict=True)), length)

    async def _cached_tokens(self, decoder: Replica) -> int:
        question = MatchPrefixRequest(request=self._request)
        with suppress(TandemError), translating_errors(decoder.name):
            match = await decoder.stub.MatchPrefix(question, timeout=_MATCH_TIMEOUT_S)
            decoder.set_open_requests(match.open_requests)
            return int(match.cached_tokens)
        return 0

    async def _responses_of(self, decoder: Replica) -> AsyncGenerator[GenerateResponse, None]:
        self._is_alone = False
        with self._journey.record.span.call("generate", decoder.address) as span:
            span.set({"tandem.choice": self._request.choice})
            span.set({"tandem.resumed_tokens": len(self._request.resume_token_ids)})
            timeout = self._journey.deadline.timeout
            call = decoder.stub.Generate(self._request, timeout=timeout, metadata=span.headers)
            try:
                with decoder.counted(), decoder.calling():
                    while isinstance(response := await call.read(), GenerateResponse):
                        self._note(decoder, response)
                        if response.notice_id:
                            await acknowledge(decoder.channel, response.notice_id)
                        if response.finish_reason:
                            span.end()  # Its reader closes this, which would look like giving up.
                        if response.tokens:
                            yield response
                        if response.finish_reason:
                            return
                raise ContractViolation("The decoder ended its stream without a finish reason.")
            finally:
                call.cancel()

    def _note(self, decoder: Replica, response: GenerateResponse) -> None:
        self._is_alone = response.is_alone
        if response.HasField("timings"):  # It has left the queue.
            decoder.forget_refusal()
        if response.HasField("decoder_peak"):
            self._journey.record.note_peaks(response)
        if response.tokens:
            self._note_progress(response)

    def _note_progress(self, response: GenerateResponse) -> None:
        self._lease.close()
        self._leg.note_progress()
        self._fruitless_plans = 0
        self._request.resume_token_ids.extend(token.token_id for token in response.tokens)
        self._request.is_admitted = True
        if not response.is_alone:
            self._request.trial_tokens = 0

    async def _recover(self, decoder: Replica, error: TandemError) -> None:
        """Gets ready to try again, or raises."""
        request = self._request
        if isinstance(error, Overloaded):
            await self._leg.note_refusal(decoder, error, is_admitted=request.is_admitted)
            return
        if is_crash(error):
            if self._is_alone:
                raise CrashedReplica.of("decoder")
            request.trial_tokens = _TRIAL_TOKENS[min(self._deaths_seen, len(_TRIAL_TOKENS) - 1)]
            self._deaths_seen += 1
        if isinstance(error, CrashedReplica):
            # An encoder died while its tower ran this request. Once may be chance.
            if self._has_crashed_an_encoder:
                raise error
            self._has_crashed_an_encoder = request.is_suspect_in_encoder = True
            error = EmbeddingGone("The encoder died while its tower ran this request.")
        # What an encoder said can name the caller's file.
        told = "Its embeddings are gone." if isinstance(error, EmbeddingGone) else error
        log.info("Request %s goes on after: %s", request.request_id, told)
        request.is_admitted = True
        await self._leg.note_failover(error)
        if isinstance(error, EmbeddingGone):
            request.is_suspect_in_encoder |= self._fruitless_plans > 0
            # The same encoder has the upload, but after a second time the decoder cannot reach it.
            await self._lease.open(elsewhere=self._fruitless_plans > 0)
            self._fruitless_plans += 1
        else:
            self._leg.avoid(decoder)
