"""Calls Decoder.Generate for one choice. If a replica fails, another continues the choice."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, closing, suppress
from dataclasses import replace

from tandem_core import contract
from tandem_core.errors import (
    CrashedReplica,
    EmbeddingGone,
    Overloaded,
    TandemError,
    Unavailable,
)
from tandem_core.rpc.pool import Replica
from tandem_core.rpc.status import translating_errors
from tandem_core.v1.decoder_pb2 import GenerateRequest, GenerateResponse, MatchPrefixRequest
from tandem_gateway.dispatch import routing
from tandem_gateway.dispatch.context import DecoderInput, RequestContext
from tandem_gateway.dispatch.crash_isolation import CrashIsolation
from tandem_gateway.dispatch.encode_call import EncodeCall
from tandem_gateway.dispatch.generate_reader import GenerateReader, NewTokens
from tandem_gateway.dispatch.retry import RetryState

_MATCH_TIMEOUT_S = 1.0

log = logging.getLogger(__name__)


class GenerateCall:
    def __init__(
        self, context: RequestContext, inputs: DecoderInput, choice: int, token_ids: Sequence[int]
    ) -> None:
        # Decoders fit their context to their memory, so a replacement may have a shorter one.
        length = contract.length_of(inputs.prompt) + inputs.sampling.max_tokens
        self._context = replace(context, model=replace(context.model, max_model_len=length))
        self._inputs = inputs
        self._choice = choice
        self._token_ids = list(token_ids)  # The answer so far.
        self._is_admitted = False
        self._replans_since_last_token = 0
        self._retry = RetryState(self._context, context.pools.decoders)
        self._isolation = CrashIsolation()

    async def tokens(
        self, encode_call: EncodeCall, *, is_first_choice: bool
    ) -> AsyncGenerator[NewTokens, None]:
        """Yields the choice's tokens, with no gap and no repeat after a failover."""
        if not is_first_choice:  # It starts when the first choice has a token.
            encode_call = encode_call.closed_copy()
            self._is_admitted = True
        with closing(encode_call):
            while True:
                request = self._request(encode_call)
                decoder = await self._choose_decoder(request)
                try:
                    async with aclosing(self._call(decoder, request, encode_call)) as attempt:
                        async for tokens in attempt:
                            yield tokens
                    return
                except (CrashedReplica, EmbeddingGone, Overloaded, Unavailable) as error:
                    await self._recover(decoder, encode_call, error)

    def _request(self, encode_call: EncodeCall) -> GenerateRequest:
        request = GenerateRequest(
            request_id=self._context.record.id,
            tenant=self._context.tenant,
            namespace=self._inputs.namespace,
            prompt=self._inputs.prompt,
            encoder=encode_call.plan.encoder,
            sampling=self._inputs.sampling,
            choice=self._choice,
            resume_token_ids=self._token_ids,
            fingerprint=self._context.model.fingerprint,
            is_admitted=self._is_admitted or self._context.is_resumed,
            is_resumed=self._context.is_resumed and not self._is_admitted,
            trial_tokens=self._isolation.tokens_to_run_alone,
            is_suspect_in_encoder=self._isolation.is_suspect_in_encoder,
            grammar=self._inputs.grammar,
        )
        if self._inputs.grammar:
            request.sampling.json_schema = "false"  # See GenerateRequest.grammar.
        return request

    async def _choose_decoder(self, request: GenerateRequest) -> Replica:
        decoders = await self._candidates()
        if len(decoders) == 1:
            return decoders[0]
        preferred = routing.preferred_decoders(self._inputs.conversation_key, decoders)
        counts = await asyncio.gather(*(_cached_tokens(each, request) for each in preferred))
        cached = dict(zip(preferred, counts, strict=True))
        decoders = await self._candidates()  # The pool may have changed during the calls.
        return routing.decoder_for(decoders, cached, contract.length_of(request.prompt))

    async def _candidates(self) -> Sequence[Replica]:
        decoders = await self._retry.candidates()
        if not (grammar := self._inputs.grammar):
            return decoders
        context = self._context
        serving = context.pools.serving(context.pools.decoders, context.model)
        for decoder in serving:
            if not decoder.state.takes_grammars:
                self._retry.avoid(decoder)  # So that it does not count as a decoder with room.
        for group in (decoders, serving):
            if capable := [each for each in group if each.state.takes_grammars]:
                return capable
        raise Unavailable(
            f"No decoder can enforce {grammar.param}, because all are of an earlier release. "
            "Upgrade them.",
            param=grammar.param,
            retry_after_s=1,
        )

    async def _call(
        self, decoder: Replica, request: GenerateRequest, encode_call: EncodeCall
    ) -> AsyncGenerator[NewTokens, None]:
        with self._context.record.span.call("generate", decoder.address) as span:
            span.set({"tandem.choice": self._choice, "tandem.resumed_tokens": len(self._token_ids)})
            stream = self._context.pools.token_streams.of(decoder)
            reader = GenerateReader(stream, request, self._context.deadline.timeout, span.headers)
            with closing(reader), decoder.counted(), decoder.calling(request.tenant):
                while True:
                    token_ids, response = await reader.read()
                    self._token_ids += token_ids
                    if response is None:
                        yield token_ids, None
                        continue
                    self._note_response(decoder, response)
                    await self._isolation.note_response(decoder, response)
                    if response.finish_reason:
                        # The caller closes this generator, which would mark the span cancelled.
                        span.end()
                    if token_ids:
                        encode_call.close()  # The embeddings are in the KV cache.
                        yield token_ids, response
                    if response.finish_reason:
                        return

    def _note_response(self, decoder: Replica, response: GenerateResponse) -> None:
        if response.HasField("timings"):  # The request has left the decoder's queue.
            decoder.forget_refusals()
        if response.HasField("decoder_peak"):
            self._context.record.note_peak_memory(response)
        if response.tokens:
            self._is_admitted = True
            self._replans_since_last_token = 0
            self._retry.note_progress()

    async def _recover(self, decoder: Replica, encode_call: EncodeCall, error: TandemError) -> None:
        """Prepares the next attempt. Raises if there must be none."""
        error = self._isolation.note_failure(error)
        if isinstance(error, Overloaded):
            await self._retry.note_refusal(decoder, error, is_admitted=self._is_admitted)
            return
        # An encoder's message can have the name of a user's file, which must not be logged.
        cause = "Its embeddings are gone." if isinstance(error, EmbeddingGone) else error
        log.info("Request %s goes on after: %s", self._context.record.id, cause)
        self._is_admitted = True
        await self._retry.note_failover(error)
        if not isinstance(error, EmbeddingGone):
            self._retry.avoid(decoder)
            return
        # The same encoder is tried first, because it has the upload. If that fails too, the
        # decoder probably cannot reach it. The cause can be on either side, so both are changed.
        is_repeated = self._replans_since_last_token > 0
        if is_repeated:
            self._retry.avoid(decoder)
            self._isolation.note_embeddings_lost_again()
        await encode_call.open(avoid_last_encoder=is_repeated)
        self._replans_since_last_token += 1


async def _cached_tokens(decoder: Replica, request: GenerateRequest) -> int:
    with suppress(TandemError), translating_errors(decoder.name):
        query = MatchPrefixRequest(request=request)
        match = await decoder.stub.MatchPrefix(query, timeout=_MATCH_TIMEOUT_S)
        decoder.set_open_requests(match.open_requests)
        return int(match.cached_tokens)
    return 0
