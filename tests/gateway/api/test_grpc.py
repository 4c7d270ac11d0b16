import os
import queue

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from PIL import Image

from tandem_core.errors import InvalidRequest, MediaTooLarge, ModelNotFound
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE, MEDIA_KIND_VIDEO
from tests.support.media.drawing import encoded
from tests.support.messages import clip, image, user, video
from tests.support.tiers.cluster import eventually
from tests.support.tiers.inner_calls import raising, source_of


def chat(server, *media, chunks=(), **fields):
    """Answers a request for an upload with `chunks`, then closes its side."""
    message = {"role": "user", "parts": [{"media": item} for item in media]}
    sampling = {"max_tokens": 24, "ignore_eos": True}
    outgoing, events = queue.SimpleQueue(), []
    outgoing.put(pb.ChatRequest(completion={"messages": [message], "sampling": sampling, **fields}))
    try:
        for event in server.gateway.Chat(iter(outgoing.get, None)):
            events.append(event)
            if event.HasField("upload"):
                for chunk in chunks:
                    outgoing.put(pb.ChatRequest(chunk={"data": chunk}))
                outgoing.put(None)
    finally:
        outgoing.put(None)
    return events


def tokens_of(events):
    return [token for event in events for token in event.delta.token_ids]


def test_a_file_of_no_stated_kind_gets_the_same_answer_as_over_http(server):
    data = clip(seed=70)
    events = chat(server, {"data": data, "options": {"num_frames": 5}})
    reply = server.ask(user(video(data, num_frames=5)))
    assert events[0].started.media[0].kind == MEDIA_KIND_VIDEO
    assert tokens_of(events) == reply.tokens
    assert "".join(event.delta.text for event in events) == reply.text
    assert events[-1].finished.usage.prompt_tokens == reply["usage"]["prompt_tokens"]


def test_a_large_file_goes_up_in_chunks_and_only_once(server):
    data = encoded(Image.frombytes("RGB", (1200, 1000), os.urandom(3_600_000)), "BMP")
    chunks = [data[at : at + 2**20] for at in range(0, len(data), 2**20)]
    first = chat(server, {"source": source_of(data)}, chunks=chunks)
    second = chat(server, {"source": source_of(data)})
    assert first[0].upload.source == source_of(data) and second[0].HasField("started")
    assert tokens_of(first) == tokens_of(second) == server.ask(user(image(data))).tokens


@pytest.mark.parametrize(
    ("chunks", "words"),
    [([b"1234"], "SHA-256"), ([b"12"], "its end"), ([b"12345"], "5 bytes"), ([b""], "empty")],
)
def test_an_upload_that_is_not_what_was_offered_is_refused(server, chunks, words):
    with raising(InvalidRequest) as caught:
        chat(server, {"source": source_of(b"abcd"), "name": "cat.png"}, chunks=chunks)
    assert str(caught.value).startswith("cat.png: ") and words in str(caught.value)


@pytest.mark.parametrize(
    ("media", "fields", "kind", "words"),
    [
        ([], {"model": "图" * 9000}, ModelNotFound, "is not served here"),
        ([{}], {}, InvalidRequest, "messages[0].parts[0]: The media has neither"),
        (
            [{"data": b"x", "kind": MEDIA_KIND_IMAGE, "options": {"fps": 1}}],
            {},
            InvalidRequest,
            "fps applies to videos only",
        ),
        ([{"source": {"digest": b"short"}}], {}, InvalidRequest, "5 bytes"),
        ([{"data": b"xy", "frame_sizes": [1, 2]}], {}, InvalidRequest, "add up to 3"),
        ([{"data": b"x"}] * 257, {}, MediaTooLarge, "257 media items, over the limit of 256"),
        (
            [{"source": {"digest": bytes(32), "size_bytes": 10**10}}],
            {},
            MediaTooLarge,
            "10,000,000,000 bytes, over the limit of 8,000,000,000",
        ),
    ],
)
def test_errors_arrive_with_their_type_and_cause(server, media, fields, kind, words):
    with raising(kind) as caught:
        chat(server, *media, **fields)
    assert words in str(caught.value)


@pytest.mark.parametrize(("tier", "name"), [(0, "Gateway"), (1, "Encoder"), (2, "Decoder")])
def test_every_tier_has_health_checks_and_reflection(server, tier, name):
    channel, service = server.tiers[tier].channel, f"tandem.v1.{name}"
    request = health_pb2.HealthCheckRequest(service=service)
    serving = health_pb2.HealthCheckResponse.SERVING
    eventually(lambda: health_pb2_grpc.HealthStub(channel).Check(request).status == serving)
    described = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(service)
    assert described.name == f"tandem/v1/{name.lower()}.proto"
