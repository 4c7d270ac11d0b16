"""An encoder that sends the wrong thing fails one request, and nothing else."""

from contextlib import ExitStack

import pytest

from tandem_core.errors import (
    ContextLengthExceeded,
    ContractViolation,
    EmbeddingGone,
    InvalidRequest,
    ModelMismatch,
)
from tandem_core.v1.layout_pb2 import D_TYPE_FLOAT32
from tests.support.messages import image, scene, user
from tests.support.models import tiny_model
from tests.support.tiers.cluster import Server, eventually, streamed_tokens
from tests.support.tiers.cues import holding
from tests.support.tiers.inner_calls import generate_request, generated, raising
from tests.support.tiers.ports import free_ports

ROW = 2 * tiny_model.WIDTH  # Bytes, in bfloat16.
NAN = b"\xc0\x7f"


def fetching(data=lambda rows: rows, fingerprint=None, **shape):
    def alter(replies):
        for reply in replies:
            if reply.HasField("data"):
                reply.data = data(reply.data)
            if reply.HasField("header"):
                reply.header.shape.MergeFrom(type(reply.header.shape)(**shape))
                reply.header.fingerprint = fingerprint or reply.header.fingerprint
            yield reply

    return "on_fetch", alter


def planning(edit):
    def alter(replies):
        for reply in replies:
            if reply.HasField("plan"):
                spans = [s.span for s in reply.plan.layouts[0].segments if s.HasField("span")]
                edit(reply.plan, spans[0])
            yield reply

    return "on_encode", alter


FAULTS = {
    "too few rows": (fetching(lambda d: d[:-ROW], rows=15), "15 rows", "16 rows"),
    "too few rows, unannounced": (fetching(lambda d: d[:-ROW]), "15 rows", "16 rows"),
    "too many rows": (fetching(lambda d: d + d[:ROW], rows=17), "17 rows", "16 rows"),
    "too many rows, unannounced": (fetching(lambda d: d + d), "32 rows", "16 rows"),
    "wrong width": (fetching(lambda d: d[: 8 * ROW], width=32), "width 32", "width 64"),
    "wrong type": (fetching(lambda d: d + d, dtype=D_TYPE_FLOAT32), "float32", "bfloat16"),
    "NaN": (fetching(lambda d: NAN * 3 + d[6:]), "3 NaN", "1021 of its 1024"),
    "another model's rows": (fetching(fingerprint="f00d"), "f00d", "{fingerprint}"),
    "no rows": (("on_fetch", lambda replies: iter(())), "0 embeddings", "1 were"),
    "another model's plan": (
        planning(lambda plan, _: setattr(plan.encoder, "fingerprint", "f00d")),
        *("f00d", "{fingerprint}"),
    ),
    "more placeholders than rows": (
        planning(lambda _, span: setattr(span.shape, "rows", 20)),
        *("16 rows", "20 rows"),
    ),
    "a plan for a wider model": (
        planning(lambda _, span: setattr(span.shape, "width", 96)),
        *("width 96", "width 64"),
    ),
    "too few positions": (planning(lambda _, span: span.positions.append(0)), "1 position", "48"),
    "no layout": (planning(lambda plan, _: plan.layouts.pop()), "0 layouts", "1 media"),
}
NEIGHBOUR = user("Tell a story.")


@pytest.fixture(scope="module")
def undisturbed(_server):
    return _server.ask(NEIGHBOUR, max_tokens=100).tokens


@pytest.mark.parametrize("fault", FAULTS)
def test_a_mismatch_fails_its_request_with_both_values_and_spares_its_neighbour(
    meddled, undisturbed, fault
):
    (server, meddler), ((hook, alter), got, wanted) = meddled, FAULTS[fault]
    message = user(image(scene(), detail="low"), "What is this?")
    setattr(meddler, hook, alter)
    with ExitStack() as stack:
        with holding() as held:
            fields = {"max_tokens": len(undisturbed), "cache_salt": held}
            neighbour = stack.enter_context(server.stream(NEIGHBOUR, **fields))
            error = server.refusal(message, cache_salt=fault, status=500)
            assert server.decoder_state().used_blocks, "the neighbour must have been running"
        assert streamed_tokens(neighbour) == undisturbed

    assert got in error["message"]
    assert wanted.format(fingerprint=server.decoder_state().replica.fingerprint) in error["message"]
    assert error["code"] == ("model_mismatch" if "another" in fault else "contract_violation")
    meddler.behave()
    assert server.ask(message, cache_salt=fault).tokens == server.ask(message).tokens


def test_an_encoder_with_other_weights_under_the_same_config_is_told_apart(
    tiers, tiny, server, tmp_path
):
    stranger = tiers.start("encoder", tiny_model.write(tmp_path, seed=1))
    decoder = server.tiers[2]
    [port] = free_ports(1)
    gateway = tiers.start(
        "gateway", tiny, port=port, encoder=stranger.address, decoder=decoder.address
    )
    mixed = Server(tiny, gateway, stranger, decoder)
    gateway.wait_until_listening()
    stranger.wait_until_listening()
    eventually(lambda: mixed.http.get("/ready").json()["error"]["code"] == "model_mismatch")

    ours, theirs = server.encoder_state().replica, mixed.encoder_state().replica
    assert ours.metadata_digest == theirs.metadata_digest
    message = mixed.refusal(user(image(scene())), status=500)["message"]
    assert ours.fingerprint in message and theirs.fingerprint in message
    assert mixed.http.get("/ready").status_code == 503
    assert mixed.ask(NEIGHBOUR).tokens == server.ask(NEIGHBOUR).tokens


@pytest.mark.parametrize(
    ("edit", "kind", "words"),
    [
        (lambda r: r.prompt[0].tokens.token_ids.append(99_999), InvalidRequest, "99999"),
        (lambda r: r.resume_token_ids.append(99_999), InvalidRequest, "99999"),
        (lambda r: r.resume_token_ids.extend([7] * 4), InvalidRequest, "4 tokens to resume"),
        (lambda r: r.ClearField("prompt"), InvalidRequest, "empty"),
        (lambda r: r.ClearField("encoder"), ModelMismatch, "fingerprint"),
        (lambda r: setattr(r.encoder, "instance_id", "127.0.0.1:1"), EmbeddingGone, "cannot find"),
        (lambda r: setattr(r, "namespace", b"other"), EmbeddingGone, "neither stored nor leased"),
        (lambda r: setattr(r.prompt[1].span.shape, "rows", 2**31), ContextLengthExceeded, "4096"),
        (lambda r: setattr(r.prompt[1].span, "advance", 2**31), ContractViolation, "16777216"),
    ],
)
def test_the_decoder_checks_what_a_gateway_sends(server, edit, kind, words):
    with generate_request(server, user(image(scene(77), detail="low")), max_tokens=4) as request:
        edit(request)
        with raising(kind) as caught:
            generated(server, request)
    assert words in str(caught.value)
