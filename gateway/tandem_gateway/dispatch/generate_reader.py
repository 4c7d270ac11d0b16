"""Reads the tokens of one Generate call in order, from the call itself and from a token stream."""

import asyncio
from typing import Any

from tandem_core.errors import ContractViolation
from tandem_core.v1.decoder_pb2 import GenerateRequest, GenerateResponse
from tandem_gateway.dispatch.token_streams import TokenStream

# Token ids, and the response that brought them. Tokens from a token stream have no response.
NewTokens = tuple[list[int], GenerateResponse | None]


class GenerateReader:
    """Starts the call. `close` cancels it."""

    def __init__(
        self, stream: TokenStream, request: GenerateRequest, timeout: float | None, metadata: Any
    ) -> None:
        self._stream = stream
        request.stream_id = stream.id
        request.call_id = self._call_id = stream.new_call_id()
        self._call = stream.decoder.stub.Generate(request, timeout=timeout, metadata=metadata)
        self._inbox = stream.join(self._call_id)
        self._next_response: asyncio.Task[Any] | None = None  # Set while tokens use the stream.
        self._num_streamed = 0

    async def read(self) -> NewTokens:
        if self._next_response is None:
            response = await self._call.read()
        else:
            if not self._inbox:
                await self._inbox.next_put()
            if token_ids := self._inbox.popleft():
                self._num_streamed += len(token_ids)
                return token_ids, None
            response = await self._next_response
            self._next_response = None
        if not isinstance(response, GenerateResponse):
            raise ContractViolation("The decoder ended its stream without a finish reason.")
        if response.continues_in_stream:
            self._next_response = asyncio.create_task(self._call.read())
            self._next_response.add_done_callback(lambda _: self._stream.leave(self._call_id))
        elif response.tokens and not response.finish_reason:
            self._stream.open()  # Only now, so that it does not delay the first token.
        missed = response.streamed_token_ids[self._num_streamed :]
        return missed + [token.token_id for token in response.tokens], response

    def close(self) -> None:
        self._call.cancel()
        self._stream.leave(self._call_id)
        if self._next_response:
            self._next_response.cancel()
