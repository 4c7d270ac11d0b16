"""Sends and receives a file in chunks, over a gRPC stream."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any, Protocol

import grpc

from tandem_core.contract import CHUNK_BYTES
from tandem_core.errors import InvalidRequest
from tandem_core.runtime.deadlines import time_limit
from tandem_core.v1.media_pb2 import Source

IDLE_TIMEOUT_S = 60.0
# An upload must bring this much in each IDLE_TIMEOUT_S. Otherwise a byte a minute would keep it.
MIN_PROGRESS_BYTES = 32 << 10
_CANCELLATION_S = 0.5


class Reader(Protocol):
    async def read(self) -> Any: ...


def in_chunks(data: bytes) -> Iterator[bytes]:
    return (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))


async def without_small_chunks(chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    """Joins small chunks, such as a video's frames, because each chunk costs a message."""
    held = b""
    async with aclosing(chunks):
        async for chunk in chunks:
            if len(held := held + chunk) >= MIN_PROGRESS_BYTES:
                yield held
                held = b""
    if held:
        yield held


async def read_message(context: Reader, field: str) -> Any:
    """Reads the caller's next message, which must have `field` set, and returns that field."""
    async with time_limit(IDLE_TIMEOUT_S, f"The caller sent no {field}"):
        return await _read_field(context, field)


async def _read_field(context: Reader, field: str) -> Any:
    message = await context.read()
    await check_not_ended(message, field)
    return field_of(message, field)


async def wait_for_cancellation() -> None:
    """Call it after EOF. gRPC also gives EOF for a cancelled call, and cancels the handler next."""
    await asyncio.sleep(_CANCELLATION_S)


async def check_not_ended(message: object, field: str) -> None:
    if message is grpc.aio.EOF:
        await wait_for_cancellation()  # Or a lost connection would count as an invalid request.
        raise InvalidRequest(f"The stream needed its next {field}, but came to its end.")


def field_of(message: Any, field: str) -> Any:
    if not message.HasField(field):
        got = message.WhichOneof("message") or "nothing"
        raise InvalidRequest(f"The stream needed its next {field}, but came to {got}.")
    return getattr(message, field)


async def read_chunks(context: Reader, source: Source) -> AsyncGenerator[bytes, None]:
    received = 0
    while received < source.size_bytes:
        data, wanted = b"", min(MIN_PROGRESS_BYTES, source.size_bytes - received)
        async with time_limit(IDLE_TIMEOUT_S, f"The caller sent under {wanted:,} bytes of a file"):
            while len(data) < wanted:
                if not (chunk := (await _read_field(context, "chunk")).data):
                    raise InvalidRequest("An upload has an empty chunk.")
                data += chunk
        received += len(data)
        if received > source.size_bytes:
            raise InvalidRequest(
                f"An upload reached {received} bytes, but its source has {source.size_bytes}."
            )
        yield data


async def write_quietly(call: grpc.aio.StreamStreamCall[Any, Any], message: object) -> bool:
    """Returns False if the call has ended. To get the error, read from the call."""
    try:
        await call.write(message)
    except (asyncio.InvalidStateError, grpc.RpcError):
        return False
    return True
