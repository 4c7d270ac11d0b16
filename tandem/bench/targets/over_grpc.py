"""Sends the load to Tandem's gateway over gRPC, with the Python client."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from tandem.bench.targets.base import Options, Send, Target
from tandem.bench.targets.reply import ChunkArrival, Failure, Reply
from tandem.bench.workload.requests import Request
from tandem.client import requests
from tandem.client.asynchronous import AsyncClient
from tandem.client.inputs import Media
from tandem.client.synchronous import Client
from tandem_core.errors import TandemError


def check(options: Options) -> None:
    """Raises if the client would refuse the options. It runs before a model is loaded."""
    requests.Request("", (), _fields(options))


@asynccontextmanager
async def target(connected: Client, options: Options) -> AsyncIterator[Target]:
    async with AsyncClient() as client:
        client._target = connected._target  # The same addresses, key and certificates.

        def prepare(request: Request) -> Send:
            return partial(_send, client, request, _fields(options), options.timeout)

        yield Target(
            address=client.address,
            protocol="grpc",
            model=(await client.describe(timeout=options.timeout)).name,
            is_tandem=True,
            ignores_eos=bool(_fields(options)["ignore_eos"]),
            prepare=prepare,
        )


def _fields(options: Options) -> dict[str, Any]:
    fields = {"max_tokens": options.output_len, **options.for_tandem(), **options.media}
    return fields | dict(options.extra_body)


async def _send(
    client: AsyncClient, request: Request, fields: dict[str, Any], timeout_s: float
) -> Reply:
    media = [Media(item.content, name=item.name) for item in request.items]
    reply = Reply(time.perf_counter())
    try:
        async with (
            asyncio.timeout(timeout_s),
            # It does not wait for a limit, because a refusal is a result, as it is over HTTP.
            client.stream(request.text, *media, max_wait=0, **fields) as stream,
        ):
            async for delta in stream:
                reply.ended_at = time.perf_counter()
                if delta.token_ids:
                    reply.arrivals.append(ChunkArrival(reply.ended_at, len(delta.token_ids)))
            answer = stream.answer
    except TimeoutError:
        raise Failure.of_timeout(timeout_s) from None
    except TandemError as error:  # The cause is named as it would be over HTTP.
        raise Failure(f"{error.http_status.value} {error.code}", str(error)) from error
    reply.text, reply.finish_reason = answer.text, answer.finish_reason
    reply.prompt_tokens = answer.usage.prompt_tokens
    reply.cached_tokens = answer.usage.cached_tokens
    reply.completion_tokens = answer.usage.completion_tokens
    reply.timings = answer.timings
    return reply
