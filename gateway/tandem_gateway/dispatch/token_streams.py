"""Calls Decoder.StreamTokens, which brings the tokens of many Generate calls in one message."""

import asyncio
import contextvars
import itertools
import logging
import secrets
from collections import deque

import grpc

from tandem_core.rpc.pool import Replica
from tandem_core.runtime.tasks import exit_if_failed
from tandem_core.v1.decoder_pb2 import StreamTokensRequest

log = logging.getLogger(__name__)


class Inbox(deque[list[int]]):
    """The tokens of one Generate call. An empty list ends them. It costs less than asyncio.Queue.

    It has no limit, so a slow client holds up no other client. `max_tokens` bounds its size.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiter = self._loop.create_future()

    def put(self, token_ids: list[int]) -> None:
        self.append(token_ids)
        if not self._waiter.done():
            self._waiter.set_result(None)

    def next_put(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter


class TokenStream:
    """The stream from one decoder. It closes when the last Generate call has left it."""

    def __init__(self, decoder: Replica) -> None:
        self.id = secrets.token_bytes(16)
        self.decoder = decoder
        self.has_ended = False
        self.new_call_id = itertools.count().__next__
        self._inboxes: dict[int, Inbox] = {}
        self._reading: asyncio.Task[None] | None = None

    def join(self, call_id: int) -> Inbox:
        self._inboxes[call_id] = Inbox()
        return self._inboxes[call_id]

    def leave(self, call_id: int) -> None:
        """Safe to call more than once."""
        if call_id in self._inboxes:
            self._inboxes.pop(call_id).put([])
        if not self._inboxes:
            self.has_ended = True
            if self._reading:
                self._reading.cancel()

    def open(self) -> None:
        """Safe to call more than once."""
        if not self._reading:
            # With a copy of this context, the task would keep the current request's record alive.
            self._reading = asyncio.create_task(self._read(), context=contextvars.Context())
            self._reading.add_done_callback(exit_if_failed)

    async def _read(self) -> None:
        call = None
        try:
            call = self.decoder.stub.StreamTokens(StreamTokensRequest(stream_id=self.id))
            async for response in call:
                token_ids, start = response.token_ids[:], 0
                call_ids, counts = response.call_ids[:], response.token_counts[:]
                if len(call_ids) != len(counts) or sum(counts) != len(token_ids):
                    log.warning("%s sent wrong counts in its token stream", self.decoder.name)
                    return  # The Generate calls repeat the tokens, and go on without the stream.
                for call_id, count in zip(call_ids, counts, strict=True):
                    if call_id in self._inboxes:
                        self._inboxes[call_id].put(token_ids[start : start + count])
                    start += count
        except grpc.RpcError as error:
            # An older decoder lacks the method. A Generate call then brings its own tokens, or
            # reports that the decoder is lost.
            log.debug("%s ended its token stream with %s", self.decoder.name, error.code())
        finally:
            self.has_ended = True
            if call:
                call.cancel()


class TokenStreams:
    def __init__(self) -> None:
        self._streams: dict[Replica, TokenStream] = {}

    def of(self, decoder: Replica) -> TokenStream:
        self._streams = {key: each for key, each in self._streams.items() if not each.has_ended}
        if decoder not in self._streams:
            self._streams[decoder] = TokenStream(decoder)
        return self._streams[decoder]
