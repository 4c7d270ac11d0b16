"""Converts a request's outputs to GenerateResponse messages, and writes them to the caller."""

import time
from collections.abc import Callable
from typing import Any

from grpc.aio import ServicerContext

from tandem_compute import usage
from tandem_core.errors import TandemError
from tandem_core.v1.decoder_pb2 import GenerateResponse
from tandem_decoder.engine.request_state import Output, RequestState
from tandem_decoder.service import metrics
from tandem_decoder.service.token_streams import OutputQueue


async def stream_outputs(
    request: RequestState,
    outputs: OutputQueue,
    context: ServicerContext[Any, Any],
    on_first_token: Callable[[], None],
) -> None:
    has_sent_tokens = False
    while True:
        response, error = await _next_response(outputs)
        is_first = bool(response.tokens) and not has_sent_tokens
        if is_first:
            has_sent_tokens = True
            on_first_token()
            _add_first_token_stats(response, request)
        if is_first or response.finish_reason:
            response.encoder_peak.CopyFrom(request.fetch_stats.encoder_peak)
            response.decoder_peak.CopyFrom(usage.peak_memory())
        # Crash isolation needs the messages of a request that runs alone in order with the status.
        if response.tokens and not (response.is_alone or response.finish_reason or error):
            response.continues_in_stream = outputs.join_stream()
        if response.tokens or response.is_alone or response.streamed_token_ids:
            await context.write(response)
        if error:
            raise error
        if response.finish_reason:
            return


async def _next_response(outputs: OutputQueue) -> tuple[GenerateResponse, TandemError | None]:
    """Waits for an output. Returns one message with all that are ready, and any error after it."""
    output = await outputs.get()
    response = GenerateResponse(streamed_token_ids=outputs.streamed_token_ids)
    outputs.streamed_token_ids.clear()
    while isinstance(output, Output):
        if output.token is None:
            response.notice_id = output.notice_id
        else:
            response.tokens.append(output.token)
        response.finish_reason = output.finish_reason
        response.is_alone = output.is_alone
        if outputs.empty():
            return response, None
        output = outputs.get_nowait()
    return response, output


def _add_first_token_stats(response: GenerateResponse, request: RequestState) -> None:
    assert request.first_step_at is not None
    timings, stats = response.timings, request.fetch_stats
    timings.fetch_s = stats.fetch_s
    timings.media_decode_s = stats.media_decode_s
    timings.tower_s = stats.tower_s
    timings.queue_s = request.first_step_at - request.arrived_at - stats.fetch_s
    timings.prefill_s = time.perf_counter() - request.first_step_at
    response.cached_tokens = request.num_cached_tokens
    metrics.count_prompt(len(request.inputs.prompt), request.num_cached_tokens)
