"""Calling an encoder and a decoder directly, as a gateway does."""

import hashlib
import queue
from contextlib import contextmanager

import pytest

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.rpc.status import translating_errors
from tandem_core.text.template import ChatTemplate
from tandem_core.text.tokenizer import Tokenizer
from tandem_core.v1 import decoder_pb2, encoder_pb2, media_pb2
from tandem_gateway.api.http.chat_completions.requests import InlineFiles, completion_of
from tandem_gateway.api.http.schema import ChatBody
from tandem_gateway.inputs.prompt import PromptBuilder


def source_of(data):
    return media_pb2.Source(digest=hashlib.sha256(data).digest(), size_bytes=len(data))


def completion(*messages, **fields):
    """The gRPC form of an HTTP body, with the files inside it."""
    body, inline = ChatBody.model_validate({"messages": list(messages), **fields}), InlineFiles()
    converted = completion_of(body, {}, inline)
    for part in (part for turn in converted.messages for part in turn.parts):
        if part.media.HasField("source"):
            part.media.data = b"".join(inline.pieces[part.media.source.digest])
    return converted


@contextmanager
def raising(kind):
    with pytest.raises(kind) as caught, translating_errors("The tier"):
        yield caught


@contextmanager
def lease(server, items, request_id="test", namespace=b""):
    """Yields the plan for some gateway_pb2.Media, and the sources that had to be uploaded."""
    offer = encoder_pb2.Offer(request_id=request_id, namespace=namespace)
    for item in items:
        is_video = item.kind == media_pb2.MEDIA_KIND_VIDEO
        options = {"video_options" if is_video else "image_options": item.options}
        content = {"source": source_of(item.data), "frame_sizes": item.frame_sizes}
        offer.items.add(name=item.name, kind=item.kind, **content, **options)
    data_of = {source_of(item.data).digest: item.data for item in items}
    outgoing, uploaded = queue.SimpleQueue(), []
    outgoing.put(encoder_pb2.EncodeRequest(offer=offer))
    call = server.encoder.Encode(iter(outgoing.get, None))
    try:
        while (reply := next(call)).HasField("upload"):
            uploaded.append(reply.upload.source)
            outgoing.put(encoder_pb2.EncodeRequest(chunk={"data": data_of[uploaded[-1].digest]}))
        yield reply.plan, uploaded
    finally:
        outgoing.put(None)
        call.cancel()


@contextmanager
def generate_request(server, *messages, **sampling):
    """What a gateway would send the decoder, with its lease held open."""
    turns = completion(*messages).messages
    items = [part.media for turn in turns for part in turn.parts if part.HasField("media")]
    checkpoint = Checkpoint.find(str(server.model))
    with lease(server, items) as (plan, _):
        prompt = PromptBuilder(ChatTemplate(checkpoint), Tokenizer(checkpoint)).build(
            turns, plan.layouts
        )
        yield decoder_pb2.GenerateRequest(
            request_id="test", prompt=prompt, encoder=plan.encoder, sampling=sampling
        )


def generated(server, request):
    return [token.token_id for reply in server.decoder.Generate(request) for token in reply.tokens]
