"""The blocking client."""

import queue
from collections.abc import Iterator
from typing import Any, Self, Unpack

import grpc

from tandem.client import replies
from tandem.client.inputs import Attachment, Options, Prompt
from tandem.client.requests import Request
from tandem.client.results import Answer, Delta, MediaReport, ModelInfo, TokenCount
from tandem.client.target import DEFAULT_ADDRESS, Deadline, Target
from tandem_core import rpc
from tandem_core.errors import TandemError
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.gateway_pb2_grpc import GatewayStub
from tandem_core.v1.media_pb2 import Source


class Client:
    """Calls a gateway over gRPC. One client can be shared by any number of threads.

    `timeout` is the seconds that a whole call may take, unless the call gives its own.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS, *, timeout: float | None = None) -> None:
        self._target = Target(address, timeout)
        self._channel = grpc.insecure_channel(address, rpc.CHANNEL_OPTIONS)
        self._stub = GatewayStub(self._channel)

    @property
    def address(self) -> str:
        return self._target.address

    def ask(
        self,
        prompt: Prompt,
        *media: Attachment,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Answer:
        """Answers a question or a conversation. `media` goes before the last message's text."""
        with self.stream(prompt, *media, timeout=timeout, **options) as stream:
            for _ in stream:
                pass
            return stream.answer

    def stream(
        self,
        prompt: Prompt,
        *media: Attachment,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> "Stream":
        """As `ask`, piece by piece. The server's refusals are raised when it is read."""
        deadline = self._target.deadline(timeout)
        request = Request(prompt, media, options)
        return Stream(_Call(self._stub.Chat, pb.ChatRequest, request, self._target, deadline))

    def tokenize(
        self,
        prompt: Prompt,
        *media: Attachment,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> TokenCount:
        """What `ask` would cost, and what the model would see, without running the model."""
        deadline = self._target.deadline(timeout)
        request = Request(prompt, media, options)
        call = _Call(self._stub.Tokenize, pb.TokenizeRequest, request, self._target, deadline)
        return replies.token_count(list(call))

    def describe(self, *, timeout: float | None = None) -> ModelInfo:
        """The model that is served. Raises unless every tier can serve."""
        seconds = self._target.deadline(timeout).remaining_s
        with rpc.calling(self._target.name):
            described = self._stub.DescribeModel(pb.DescribeModelRequest(), timeout=seconds)
        return replies.model_info(described)

    def close(self) -> None:
        """Calls that are still under way raise Unavailable."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Stream:
    """An answer's deltas. Leaving the loop, or closing it from any thread, cancels the request."""

    def __init__(self, call: "_Call") -> None:
        self._call = call
        self._transcript = replies.Transcript()

    def __iter__(self) -> Iterator[Delta]:
        try:
            for response in self._call:
                if delta := self._transcript.add(response):
                    yield delta
            if not self._call.is_cancelled:
                self._transcript.check_finished()
        finally:
            self.close()

    @property
    def media(self) -> tuple[MediaReport, ...]:
        """What the model saw, from the first delta on."""
        return self._transcript.media

    @property
    def answer(self) -> Answer:
        """All of it, once the stream has been read to its end."""
        return self._transcript.answer()

    def close(self) -> None:
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Call:
    """Yields a call's responses, but for requests to upload, which it answers."""

    def __init__(
        self, method: Any, envelope: Any, request: Request, target: Target, deadline: Deadline
    ) -> None:
        self.is_cancelled = False
        self._peer = target.name
        self._sender = _Sender(envelope, request)
        self._call = method(iter(self._sender), timeout=deadline.remaining_s)
        # However the call ends, gRPC's sending thread must end too.
        if not self._call.add_callback(self._sender.stop):
            self._sender.stop()

    def __iter__(self) -> Iterator[Any]:
        try:
            with rpc.calling(self._peer):
                for response in self._call:
                    if response.HasField("upload"):
                        self._sender.wanted.put(response.upload.source)
                    else:
                        yield response
        except TandemError as error:
            if not self.is_cancelled:
                raise self._sender.failure or error from None
        finally:
            self.cancel()

    def cancel(self) -> None:
        if not self._call.done():
            self.is_cancelled = True  # First, since another thread may be reading.
            self._call.cancel()
        self._sender.stop()


class _Sender:
    """What gRPC's sending thread iterates over."""

    def __init__(self, envelope: Any, request: Request) -> None:
        self.wanted: queue.SimpleQueue[Source | None] = queue.SimpleQueue()
        self.failure: TandemError | None = None
        self._envelope = envelope
        self._request = request

    def __iter__(self) -> Iterator[object]:
        yield self._envelope(completion=self._request.completion)
        try:
            while source := self.wanted.get():
                for chunk in self._request.chunks_of(source):
                    yield self._envelope(chunk=chunk)
        except TandemError as error:
            # The server now misses a chunk and ends the call, whose reader raises this instead.
            self.failure = error

    def stop(self) -> None:
        self.wanted.put(None)
