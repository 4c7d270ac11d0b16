"""With a second replica, a dead replica delays answers but loses none."""

import asyncio
import os
import re
import signal
from contextlib import ExitStack
from functools import partial

import pytest
from PIL import Image

import tandem
from tandem_core.v1.decoder_pb2_grpc import DecoderStub
from tests.decoder.engine.test_crash_isolation import acknowledge
from tests.e2e.serving.test_reuse import blinking
from tests.support.media.drawing import encoded
from tests.support.messages import clip, image, scene, tool, user
from tests.support.tiers import faults
from tests.support.tiers.cluster import PATIENCE_S, eventually, streamed_tokens
from tests.support.tiers.cues import holding, namespace_of
from tests.support.tiers.fleet import kill
from tests.support.tiers.inner_calls import generate_request

QUESTION = "What happens?", clip(seed=110)
# Uses all state that another replica must rebuild: random draws, penalties and buffered text.
SAMPLED = {"max_tokens": 60, "ignore_eos": True, "temperature": 1, "seed": 7, "logprobs": True}
SAMPLED |= {"frequency_penalty": 0.5, "stop": [f"{letter}never" for letter in "aeiou"]}


@pytest.fixture(scope="module")
def expected(_server):
    with tandem.Client(_server.tiers[0].address) as client:
        return client.ask(*QUESTION, **SAMPLED).choices


@pytest.mark.parametrize("stage", ["plan", "fetch", "prefill", "decode"])
@pytest.mark.parametrize("name", ["gateway", "encoder", "decoder"])
def test_kill_9(pair, expected, salt, meanwhile, name, stage):
    pair.faults.arm(stage)
    with pair.client() as client:
        asking = meanwhile(client.ask, *QUESTION, cache_salt=salt, **SAMPLED)
        pair.faults.wait_until_reached()
        if (name, stage) in (("decoder", "plan"), ("encoder", "decode")):
            # No replica of this tier has the request at this stage, so both are killed.
            for replica in getattr(pair, f"{name}s"):
                kill(replica)
        else:
            kill(pair.busy(name, client))
        pair.faults.release()
        if name == "decoder" and stage == "plan":
            pair.heal()
        assert asking.result(PATIENCE_S).choices == expected
    eventually(pair.holds_nothing)


@pytest.mark.parametrize("name", ["encoder", "decoder"])
def test_reused_patches_give_the_same_bits_after_a_failover(pair, client, salt, meanwhile, name):
    question, options = ("What happens?", blinking(20)), {"reuse_still": True, **SAMPLED}
    calm = client.ask(*question, **options)
    assert calm.media[0].computed_share < 0.5
    pair.faults.arm("fetch")
    with pair.client() as failing_over:
        asking = meanwhile(failing_over.ask, *question, cache_salt=salt, **options)
        pair.faults.wait_until_reached()
        kill(pair.busy(name, failing_over))
        pair.faults.release()
        assert asking.result(PATIENCE_S).choices == calm.choices


def test_an_encoder_is_killed_halfway_through_a_large_upload(pair, client, meanwhile):
    check_a_large_upload_survives(pair, client, meanwhile, signal.SIGKILL)


def check_a_large_upload_survives(pair, client, meanwhile, stop_signal):
    large = encoded(Image.frombytes("RGB", (4000, 4000), os.urandom(48_000_000)), "BMP")
    question = {"detail": "low", "max_tokens": 8, "ignore_eos": True}
    pair.faults.arm("fill")
    with pair.client() as failing_over:
        asking = meanwhile(failing_over.ask, "", large, **question)
        (lost := pair.by_pid(pair.faults.wait_until_reached())).process.send_signal(stop_signal)
        try:
            assert asking.result(PATIENCE_S).choices == client.ask("", large, **question).choices
        finally:
            kill(lost)


def test_the_rest_of_an_upload_that_is_no_longer_needed_does_not_hold_up_the_answer(
    pair, meanwhile
):
    large = encoded(Image.frombytes("RGB", (4000, 4000), os.urandom(48_000_000)), "BMP")
    question, address = {"detail": "low", "ignore_eos": True}, pair.gateways[0].address

    async def ask():
        async with tandem.AsyncClient(address) as client:
            return await client.ask("", large, max_tokens=300, **question)

    with tandem.Client(address) as client:
        # Upload the file to its second-choice encoder, by killing the first choice.
        spooled = [encoder.state().spooled_source_bytes for encoder in pair.encoders]
        client.tokenize("", large, **question)
        grown = [
            e.state().spooled_source_bytes > was
            for e, was in zip(pair.encoders, spooled, strict=True)
        ]
        kill(pair.encoders[grown.index(True)])
        client.tokenize("", large, **question)
    pair.heal()
    before = sum(pair.total("generated_tokens"))
    pair.faults.arm("fill")
    asking = meanwhile(asyncio.run, ask())
    kill(pair.by_pid(pair.faults.wait_until_reached()))
    assert asking.result(PATIENCE_S).usage.completion_tokens == 300
    assert sum(pair.total("generated_tokens")) - before == 300


def test_nothing_else_runs_once_a_request_is_said_to_be_alone(pair, server):
    """Otherwise it could be blamed for a crash that another request caused."""
    decoder = DecoderStub(pair.decoders[0].channel)
    slowly = namespace_of(faults.IS_SLOW_IN_STEPS)
    with generate_request(server, user("Hi"), max_tokens=4000) as request:
        request.namespace = slowly
        next(other := decoder.Generate(request))
        request.trial_tokens, request.namespace = 100, b""
        pair.faults.arm("prefill")
        isolated = decoder.Generate(request)
        notice = next(isolated)
        assert notice.is_alone
        announced = pair.decoders[0].state().generated_tokens
        acknowledge(pair.decoders[0], notice)
        pair.faults.wait_until_reached()
        assert pair.decoders[0].state().generated_tokens == announced
    for call in (other, isolated):
        call.cancel()


def test_an_http_client_sees_one_stream_with_its_schema_kept(pair, server, salt):
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 25, "maxItems": 25}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    fields |= {"ignore_eos": False, "max_tokens": 150}
    pair.faults.arm("decode")
    with pair.servers[0].stream(user(image(scene(111))), cache_salt=salt, **fields) as chunks:
        kill(pair.by_pid(pair.faults.wait_until_reached()))
        assert streamed_tokens(chunks) == server.ask(user(image(scene(111))), **fields).tokens


def test_a_tool_call_goes_on_at_another_decoder(pair, server, salt):
    sizes = {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 25, "maxItems": 25}
    tools = [tool("cut", {"properties": {"sizes": sizes}, "required": ["sizes"]})]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    fields |= {"ignore_eos": False, "max_tokens": 200, "temperature": 1, "seed": 7}
    pair.faults.arm("decode")
    with pair.servers[0].stream(user(image(scene(112))), cache_salt=salt, **fields) as chunks:
        kill(pair.by_pid(pair.faults.wait_until_reached()))
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    [whole] = server.ask(user(image(scene(112))), **fields).choice["message"]["tool_calls"]
    assert (
        "".join(each["function"]["arguments"] for each in pieces) == whole["function"]["arguments"]
    )
    assert sum("id" in piece for piece in pieces) == 1


def test_n_unseeded_answers_go_on_at_another_gateway_as_they_began(pair, client):
    fields, hold = SAMPLED | {"n": 3, "seed": None}, ExitStack()
    fields["cache_salt"] = hold.enter_context(holding())

    async def ask():
        async with pair.client(tandem.AsyncClient) as failing_over:
            stream, lost = failing_over.stream(*QUESTION, **fields), None
            async for delta in stream:
                if not lost and delta.choice:
                    kill(lost := pair.busy("gateway", failing_over))
                    hold.close()
            assert failing_over._target.current != lost.address
            return stream.answer, stream._started.seed

    answer, seed = asyncio.run(ask())
    assert answer.choices == client.ask(*QUESTION, **fields | {"seed": seed}).choices
    assert answer.usage.completion_tokens == 180


def test_a_rolling_restart_of_everything_under_load(pair, expected, salt, meanwhile):
    is_over, served = False, []

    def keep_asking(number):
        while not is_over:
            fields = SAMPLED | {"cache_salt": f"{salt} {number} {len(served) % 3}"}
            served.append(client.ask(*QUESTION, **fields).choices)

    with pair.client() as client:
        askers = [meanwhile(keep_asking, number) for number in range(3)]
        try:
            for tier in pair.all:
                before = len(served)
                eventually(lambda: len(served) > before or any(a.done() for a in askers))  # noqa: B023
                tier.process.terminate()
                assert tier.process.wait(PATIENCE_S) == 0
                pair.heal()
        finally:
            is_over = True
        for asker in askers:
            asker.result(PATIENCE_S)
    assert set(served) == {expected}


@pytest.mark.parametrize(
    "poison", [faults.KILLS_DECODERS, faults.KILLS_DECODERS_LATE, faults.KILLS_ENCODERS]
)
def test_a_request_that_crashes_replicas_fails_alone_and_only_once(pair, client, meanwhile, poison):
    long = SAMPLED | {"max_tokens": 300, "num_frames": 12, "stop": None, "logprobs": None}
    undisturbed = client.ask(*QUESTION, **long).choices
    is_for_encoders, gateway = poison == faults.KILLS_ENCODERS, pair.gateways[0]
    log_start = len(gateway.log.read_text())
    with tandem.Client(gateway.address) as failing_over, pair.supervised() as restarted:
        # The other requests are held, so that they are still in the tier when it crashes.
        pair.faults.keep_from_tower()
        with holding(faults.WAITS_FOR_TOWER if is_for_encoders else None) as held:
            ask = partial(failing_over.ask, QUESTION[0], cache_salt=held, **long)
            neighbours = [meanwhile(ask, QUESTION[1] + bytes(8 * n)) for n in range(5)]
            tier = pair.encoders if is_for_encoders else pair.decoders
            eventually(lambda: sum(each.state().open_requests for each in tier) == 5)
            with pytest.raises(tandem.CrashedReplica, match="running alone"):
                failing_over.ask(*QUESTION, cache_salt=poison, **SAMPLED)
        pair.faults.release()
        answers = [each.result(PATIENCE_S) for each in neighbours]

        with pytest.raises(tandem.CrashedReplica, match="a short while ago"):
            failing_over.ask(*QUESTION, cache_salt=poison, **SAMPLED | {"seed": 8})
        eventually(lambda: len(restarted) >= 2)
    assert len(restarted) == 2
    assert [answer.choices for answer in answers] == [undisturbed] * 5
    moved = re.findall(r"Request (\w+) goes on", gateway.log.read_text()[log_start:])
    assert {answer.request_id for answer in answers} & set(moved), "some must have been hit"
