"""The blocking client."""

import queue
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from typing import Any, Self, Unpack

from tandem.client import mapping, replies
from tandem.client.inputs import Attachment, CallOptions, MapItem, Prompt
from tandem.client.requests import Request
from tandem.client.results import Answer, Delta, ModelInfo, TokenCount
from tandem.client.target import BaseClient, Route
from tandem_core.errors import TandemError, Unavailable
from tandem_core.rpc.channels import open_blocking_channel
from tandem_core.rpc.status import translating_errors
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.gateway_pb2_grpc import GatewayStub
from tandem_core.v1.media_pb2 import Source


class Client(BaseClient):
    """Calls a gateway over gRPC. One client can be shared by any number of threads.

    `address` may list several gateways, with commas. If a call loses its gateway, it continues at
    the next one. `timeout` is the default limit for a whole call, in seconds. `api_key` defaults to
    TANDEM_API_KEY.

    An address that starts with grpcs:// uses TLS. The gateway's certificate must be for its host
    name, or for `ssl_server_name`. It must be signed by a public CA, or by one in `ssl_ca_certs`.
    """

    def _set_up_channels(self) -> None:
        self._channels = {
            each: open_blocking_channel(each, self._target.trust) for each in self._target.addresses
        }
        self._stubs = {each: GatewayStub(channel) for each, channel in self._channels.items()}

    def ask(self, prompt: Prompt, *media: Attachment, **options: Unpack[CallOptions]) -> Answer:
        """Answers a question or a conversation. `media` goes before the last message's text."""
        return _read(self.stream(prompt, *media, **options))

    def map(
        self,
        items: Iterable[MapItem],
        *,
        concurrency: int = mapping.DEFAULT_CONCURRENCY,
        progress: bool | None = None,
        **options: Unpack[CallOptions],
    ) -> Generator[Answer | TandemError, None, None]:
        """Yields each item's Answer in order. For an item that fails, it yields the TandemError.

        An item is a prompt, a tuple of a prompt and its media, or a dict of "messages" and options.
        Items are read as they are needed. By default, the progress bar shows on a terminal or in a
        notebook. Closing the generator cancels the unfinished calls.
        """
        mapping.check(items, concurrency, options)
        return self._map(items, concurrency, progress, options)

    def stream(
        self, prompt: Prompt, *media: Attachment, **options: Unpack[CallOptions]
    ) -> "Stream":
        """Like `ask`, but streams the answer. The server's errors are raised while it is read."""
        route = self._target.route(options.pop("timeout", None), options.pop("max_wait", None))
        return Stream(_Call("Chat", self._stubs, route, Request(prompt, media, options)))

    def tokenize(
        self, prompt: Prompt, *media: Attachment, **options: Unpack[CallOptions]
    ) -> TokenCount:
        """Counts the prompt's tokens, in all and per media item, without running the model."""
        route = self._target.route(options.pop("timeout", None), options.pop("max_wait", None))
        call = _Call("Tokenize", self._stubs, route, Request(prompt, media, options))
        return replies.token_count(list(call))

    def describe(self, *, timeout: float | None = None) -> ModelInfo:
        """Describes the served model. Raises unless every tier can serve."""
        route, request = self._target.route(timeout), pb.DescribeModelRequest()
        while True:
            try:
                with _calling(route):
                    describe = self._stubs[route.address].DescribeModel
                    return replies.model_info(describe(request, **route.call_options))
            except TandemError as error:
                route.fail_over(error)

    def close(self) -> None:
        """Closes the connections. Unfinished calls raise Unavailable."""
        self._target.is_closed = True
        for channel in self._channels.values():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _map(
        self,
        items: Iterable[MapItem],
        concurrency: int,
        progress: bool | None,
        options: Mapping[str, Any],
    ) -> Generator[mapping.Outcome, None, None]:
        streams: set[Stream] = set()

        def finish(stream: Stream) -> mapping.Outcome:
            try:
                return _read(stream)
            except TandemError as error:
                return error
            finally:
                streams.discard(stream)

        def start(item: MapItem) -> Future[mapping.Outcome]:
            try:
                route, request = mapping.prepare(self._target, item, options)
                streams.add(stream := Stream(_Call("Chat", self._stubs, route, request)))
            except TandemError as error:
                failed: Future[mapping.Outcome] = Future()
                failed.set_result(error)
                return failed
            return threads.submit(finish, stream)

        unread: Iterator[MapItem] | None = iter(items)
        failure: Exception | None = None
        calls = mapping.InOrder[Future[mapping.Outcome]](items, concurrency, progress)
        with closing(calls), ThreadPoolExecutor(concurrency, "tandem-map") as threads:
            try:
                while unread is not None or calls:
                    if unread is None or not calls.has_room:
                        wait(calls.running, return_when=FIRST_COMPLETED)
                    else:
                        try:
                            calls.add(start(next(unread)))
                        except StopIteration:
                            unread = None
                        except Exception as error:  # The earlier items' answers come first.
                            unread, failure = None, error
                    yield from calls.ready()
            finally:
                for stream in streams.copy():
                    stream.close()
        if failure:
            raise failure


def _read(stream: "Stream") -> Answer:
    with stream:
        for _ in stream:
            pass
        return stream.answer


class Stream(replies.BaseStream):
    """Yields an answer's deltas. Leaving the loop, or `close` in any thread, cancels the call."""

    def __init__(self, call: "_Call") -> None:
        super().__init__()
        self._call = call

    def __iter__(self) -> Iterator[Delta]:
        try:
            for response in self._call:
                if delta := self._add(response):
                    yield delta
            if not self._call.is_cancelled:
                self._check_finished()
        finally:
            self.close()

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
    except ValueError as error:  # gRPC raises this for a call on a closed channel.
        raise Unavailable("The client is closed.") from error


class _Call:
    """One Chat or Tokenize call, which fails over to the next gateway."""

    def __init__(
        self, method: str, stubs: Mapping[str, object], route: Route, request: Request
    ) -> None:
        self._cancelled = threading.Event()
        self._method = method
        self._stubs = stubs
        self._route = route
        self._request = request
        self._lock = threading.Lock()  # Another thread may cancel during a failover.
        self._send()

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled.is_set()

    def __iter__(self) -> Iterator[Any]:
        """Yields the gateway's responses. Upload requests are answered here and not yielded."""
        while not self.is_cancelled:
            call = self._call
            try:
                with translating_errors(self._route.peer):
                    for response in call:
                        if response.HasField("upload"):
                            self._sender.requested_sources.put(response.upload.source)
                            continue
                        self._request.check_options_were_used(response)
                        self._request.record_for_resume(response)
                        self._route.note_response(response)
                        yield response
                return
            except TandemError as error:
                if not self.is_cancelled:
                    self._cancelled.wait(self._route.prepare_retry(self._sender.failure or error))
                with self._lock:
                    if not self.is_cancelled:
                        self._send()
            finally:
                call.cancel()

    def cancel(self) -> None:
        with self._lock:
            self._cancelled.set()
            self._call.cancel()

    def _send(self) -> None:
        self._sender = _Sender(getattr(pb, f"{self._method}Request"), self._request)
        method = getattr(self._stubs[self._route.address], self._method)
        with _calling(self._route):
            self._call = method(iter(self._sender), **self._route.call_options)
        # gRPC's sending thread must end with the call. add_callback fails if it has ended.
        if not self._call.add_callback(self._sender.stop):
            self._sender.stop()


class _Sender:
    """Yields the messages for gRPC's sending thread: the request, then any requested uploads."""

    def __init__(self, request_type: Any, request: Request) -> None:
        self.requested_sources: queue.SimpleQueue[Source | None] = queue.SimpleQueue()
        self.failure: TandemError | None = None
        self._request_type = request_type
        self._request = request

    def __iter__(self) -> Iterator[object]:
        yield self._request_type(completion=self._request.completion)
        try:
            while source := self.requested_sources.get():
                for chunk in self._request.chunks_of(source):
                    yield self._request_type(chunk=chunk)
        except TandemError as error:
            # The server will fail the call for a missing chunk. _Call raises this error then.
            self.failure = error

    def stop(self) -> None:
        self.requested_sources.put(None)
