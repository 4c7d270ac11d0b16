"""Serializes and parses the `data` messages of Fetch, without protobuf's copies.

The bytes on the wire are the same as protobuf's, so a peer may use the generated code. protobuf
copies the data into a message and out again, on each side.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from tandem_core.contract import CHUNK_BYTES
from tandem_core.v1.encoder_pb2 import FetchRequest, FetchResponse

_METHOD = "/tandem.v1.Encoder/Fetch"
_LENGTH_DELIMITED = 2
_DATA_TAG = FetchResponse.DATA_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
_MAX_PREFIX_BYTES = 6


def serialize(data: memoryview) -> tuple[bytes, ...]:
    """Copies the data into serialized messages, which `SerializedResponses` lets a server write."""
    chunks = (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))
    return tuple(_prefix(len(chunk)) + chunk for chunk in chunks)


def parse(serialized: bytes) -> FetchResponse | memoryview:
    """Returns a view of the data for a `data` message, and any other message as it is."""
    for start in range(2, min(_MAX_PREFIX_BYTES, len(serialized)) + 1):
        if serialized[:start] == _prefix(len(serialized) - start):
            return memoryview(serialized)[start:]
    # This can still be data, if a newer encoder has added a field to the message.
    message = FetchResponse.FromString(serialized)
    return memoryview(message.data) if message.HasField("data") else message


def fetch_method(channel: grpc.aio.Channel) -> grpc.aio.UnaryStreamMultiCallable[Any, Any]:
    """Like `EncoderStub.Fetch`, but its responses come from `parse`."""
    return channel.unary_stream(_METHOD, FetchRequest.SerializeToString, parse)


class SerializedResponses(grpc.aio.ServerInterceptor):
    """Turns off the serializer of Fetch, so that its servicer writes bytes."""

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if details.method != _METHOD:
            return handler
        return grpc.unary_stream_rpc_method_handler(handler.unary_stream, FetchRequest.FromString)


def _prefix(size: int) -> bytes:
    """The field's tag, and then its size as a varint."""
    prefix = [_DATA_TAG]
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*prefix, size])
