"""Streams answers from the gateway. The clients are small, as they share the tiers' cores."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import dataclass

import grpc

from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.gateway_pb2_grpc import GatewayStub
from tandem_core.v1.sampling_pb2 import Sampling

_SAMPLING = {"temperature": 0.7, "repetition_penalty": 1.05}


@dataclass(frozen=True)
class Request:
    text: str
    max_tokens: int
    photo: bytes | None = None  # A JPEG file. Only the HTTP client sends it.


async def over_http(port: int, request: Request) -> AsyncIterator[str]:
    """Yields the text of each server-sent event."""
    parts: list[dict] = [{"type": "text", "text": request.text}]
    if request.photo:
        url = f"data:image/jpeg;base64,{base64.b64encode(request.photo).decode()}"
        parts.insert(0, {"type": "image_url", "image_url": {"url": url}})
    chat = {"messages": [{"role": "user", "content": parts}], "max_tokens": request.max_tokens}
    body = json.dumps(chat | _SAMPLING | {"stream": True})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        writer.write(
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        if b" 200 " not in await reader.readline():
            raise RuntimeError(f"The gateway refused a request: {(await reader.read()).decode()}")
        # Each HTTP chunk holds whole events, so the lines between them can be skipped.
        while (event := (await reader.readuntil(b"\n\n")).partition(b"data: ")[2]) != b"[DONE]\n\n":
            if not event:
                continue
            if "error" in (chunk := json.loads(event)):
                raise RuntimeError(f"An answer failed: {chunk['error']}")
            if text := chunk["choices"][0]["delta"].get("content"):
                yield text


async def over_grpc(channel: grpc.aio.Channel, request: Request) -> AsyncIterator[str]:
    """Yields the text of each Delta."""
    completion = pb.Completion(
        messages=[pb.Message(role="user", parts=[pb.Part(text=request.text)])],
        sampling=Sampling(max_tokens=request.max_tokens, **_SAMPLING),
    )
    call = GatewayStub(channel).Chat([pb.ChatRequest(completion=completion)])
    try:
        async for response in call:
            if text := response.delta.text:
                yield text
    finally:
        call.cancel()
