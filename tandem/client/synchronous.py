"""The blocking client."""

import os
import queue
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, Unpack

from tandem.client import replies
from tandem.client.inputs import Attachment, Options, Prompt
from tandem.client.requests import Request
from tandem.client.results import Answer, Delta, MediaReport, ModelInfo, TokenCount
from tandem.client.target import DEFAULT_ADDRESS, Route, Target
from tandem_core.errors import TandemError, Unavailable
from tandem_core.rpc.channels import open_blocking_channel
from tandem_core.rpc.status import translating_errors
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.gateway_pb2_grpc import GatewayStub
from tandem_core.v1.media_pb2 import Source


class Client:
    """Calls a gateway over gRPC. One client can be shared by any number of threads.

    `address` may list several gateways with commas. If a call loses one, it goes on at the next.
    `timeout` is the seconds that a whole call may take, unless the call gives its own.
    `api_key` is by default TANDEM_API_KEY. An address that starts with grpcs:// is called over TLS,
    and must have a certificate for its host or `ssl_server_name`, signed by a public authority or
    by one in the file `ssl_ca_certs`.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        ssl_ca_certs: str | os.PathLike[str] | None = None,
        ssl_server_name: str | None = None,
    ) -> None:
        self._target = Target(address, timeout, api_key, ssl_ca_certs, ssl_server_name)
        self._channels = {
            each: open_blocking_channel(each, self._target.trust) for each in self._target.addresses
        }
        self._stubs = {each: GatewayStub(channel) for each, channel in self._channels.items()}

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
        route = self._target.route(timeout)
        return Stream(_Call("Chat", self._stubs, route, Request(prompt, media, options)))

    def tokenize(
        self,
        prompt: Prompt,
        *media: Attachment,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> TokenCount:
        """What `ask` would cost, and what the model would see, without running the model."""
        route = self._target.route(timeout)
        call = _Call("Tokenize", self._stubs, route, Request(prompt, media, options))
        return replies.token_count(list(call))

    def describe(self, *, timeout: float | None = None) -> ModelInfo:
        """The model that is served. Raises unless every tier can serve."""
        route, request = self._target.route(timeout), pb.DescribeModelRequest()
        while True:
            try:
                with _calling(route):
                    describe = self._stubs[route.address].DescribeModel
                    return replies.model_info(describe(request, **route.call_options))
            except TandemError as error:
                route.move_on(error)

    def close(self) -> None:
        """Calls that are still under way raise Unavailable."""
        self._target.is_closed = True
        for channel in self._channels.values():
            channel.close()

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


@contextmanager
def _calling(route: Route) -> Iterator[None]:
    try:
        with translating_errors(route.peer):
            yield
    except ValueError as error:  # How gRPC refuses a call on a closed channel.
        raise Unavailable("The client is closed.") from error


class _Call:
    """Yields a call's responses, but for requests to upload, which it answers."""

    def __init__(
        self, method: str, stubs: Mapping[str, object], route: Route, request: Request
    ) -> None:
        self.is_cancelled = False
        self._method = method
        self._stubs = stubs
        self._route = route
        self._request = request
        self._switching = threading.Lock()  # Another thread may cancel meanwhile.
        self._send()

    def __iter__(self) -> Iterator[Any]:
        while not self.is_cancelled:
            try:
                yield from self._responses()
                return
            except TandemError as error:
                with self._switching:
                    if not self.is_cancelled:
                        self._route.move_on(self._sender.failure or error)
                        self._send()

    def cancel(self) -> None:
        with self._switching:
            self.is_cancelled = True
            self._call.cancel()

    def _send(self) -> None:
        self._sender = _Sender(getattr(pb, f"{self._method}Request"), self._request)
        method = getattr(self._stubs[self._route.address], self._method)
        with _calling(self._route):
            self._call = method(iter(self._sender), **self._route.call_options)
        # However the call ends, gRPC's sending thread must end too.
        if not self._call.add_callback(self._sender.stop):
            self._sender.stop()

    def _responses(self) -> Iterator[Any]:
        try:
            with translating_errors(self._route.peer):
                for response in self._call:
                    if response.HasField("upload"):
                        self._sender.wanted.put(response.upload.source)
                        continue
                    if isinstance(response, pb.ChatResponse):
                        self._request.note(response)
                        if response.HasField("delta"):
                            self._route.note_progress()
                    yield response
        finally:
            self._call.cancel()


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
