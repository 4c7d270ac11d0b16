"""Serves StreamTokens, which sends the tokens of many Generate calls in one message."""

import asyncio
from collections import defaultdict
from typing import Any

from grpc.aio import ServicerContext

from tandem_core.errors import InvalidRequest, TandemError
from tandem_core.v1.decoder_pb2 import GenerateRequest, StreamTokensResponse
from tandem_decoder.engine.request_state import Output


class _TokenStream:
    def __init__(self) -> None:
        self.queues: set[OutputQueue] = set()
        self.unsent: defaultdict[OutputQueue, list[int]] = defaultdict(list)
        self.has_tokens = asyncio.Event()

    async def next_response(self) -> StreamTokensResponse:
        while not self.unsent:
            self.has_tokens.clear()
            await self.has_tokens.wait()
        response = StreamTokensResponse(
            call_ids=[queue.call_id for queue in self.unsent],
            token_counts=map(len, self.unsent.values()),
            token_ids=[token_id for token_ids in self.unsent.values() for token_id in token_ids],
        )
        self.unsent.clear()
        return response


class TokenStreams:
    """The open StreamTokens calls. A gateway has one while it has requests here."""

    def __init__(self) -> None:
        self.by_id: dict[bytes, _TokenStream] = {}

    async def serve(self, stream_id: bytes, context: ServicerContext[Any, Any]) -> None:
        if not stream_id or stream_id in self.by_id:
            raise InvalidRequest("stream_id is empty or already in use.", param="stream_id")
        stream = self.by_id[stream_id] = _TokenStream()
        try:
            while True:
                await context.write(await stream.next_response())
        finally:
            del self.by_id[stream_id]
            for queue in list(stream.queues):
                queue.put_nowait(Output(None))  # Its tokens go back to its Generate call.


class OutputQueue(asyncio.Queue[Output | TandemError]):
    """A request's outputs. While it is in a token stream, plain tokens skip the queue.

    The request's task then sleeps until the answer ends, and leaves the GIL to the engine.
    """

    def __init__(self, streams: TokenStreams, message: GenerateRequest) -> None:
        super().__init__()
        self.call_id = message.call_id
        self.streamed_token_ids: list[int] = []
        self._streams = streams
        self._stream_id = b"" if message.sampling.HasField("top_logprobs") else message.stream_id
        self._stream: _TokenStream | None = None

    def join_stream(self) -> bool:
        """The queue must be empty. Returns False if the stream is not open, or was used before."""
        self._stream = self._streams.by_id.get(self._stream_id)
        if self._stream is None:
            return False
        self._stream.queues.add(self)
        self._stream_id = b""
        return True

    def leave_stream(self) -> None:
        if self._stream:
            self._stream.queues.remove(self)
            self._stream.unsent.pop(self, None)
            self._stream = None

    def put_nowait(self, item: Output | TandemError) -> None:
        stream = self._stream
        if stream and isinstance(item, Output) and item.token and not item.finish_reason:
            token_id = item.token.token_id
            self.streamed_token_ids.append(token_id)
            stream.unsent[self].append(token_id)
            stream.has_tokens.set()
        else:
            self.leave_stream()
            super().put_nowait(item)
