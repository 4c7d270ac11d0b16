"""A model with recurrent layers skips what an earlier prompt has computed, and keeps its bits."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tandem_core.contract import BLOCK_TOKENS
from tests.e2e.serving.checks import SCORED, check_invariance
from tests.support.messages import assistant, clip, image, scene, user, video
from tests.support.metrics import value_of
from tests.support.models import tiny
from tests.support.patience import eventually
from tests.support.tiers.cluster import Tiers, streamed_tokens
from tests.support.tiers.cues import holding
from tests.support.tiers.ports import free_ports
from tests.tandem.verify.test_verify import DEFAULT_CASES, results, verify

BRIEF = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def hybrid_tiers(tmp_path_factory):
    with Tiers(tmp_path_factory.mktemp("logs")) as started:
        yield started


@pytest.fixture(scope="module")
def hybrid(hybrid_tiers, tmp_path_factory):
    model = tiny.write("qwen3_5", tmp_path_factory.mktemp("model"), max_position_embeddings=8192)
    port, decoder_port = free_ports(2)
    encoder = hybrid_tiers.start("encoder", model, media_workers=1, metrics_port=port)
    return hybrid_tiers.server(model, encoder, metrics_port=decoder_port)


def ask_cached(server, *messages, **fields):
    """Checks that the bits are the same with no cache. Also counts the embeddings fetched."""
    before = value_of(server.tiers[1], "tandem_encoder_embeddings_total")
    reply = server.ask(*messages, max_tokens=8, **SCORED, **fields)
    fetched = value_of(server.tiers[1], "tandem_encoder_embeddings_total") - before
    fresh = server.ask(
        *messages, max_tokens=8, cache_salt=str(hash(str(messages))), **SCORED, **fields
    )
    assert fresh.cached_tokens == 0 and reply.bits == fresh.bits
    return reply, fetched


@pytest.mark.parametrize("thinks", [False, True])
def test_a_follow_up_and_a_second_question_need_no_embedding(hybrid, thinks):
    film = video(clip(int(thinks), frames=40), num_frames=4)
    fields = {"chat_template_kwargs": {"enable_thinking": thinks}}
    first, fetched = ask_cached(hybrid, user(film, "Who?"), **fields)
    assert fetched
    assert bool(first.choice["message"].get("reasoning_content")) == thinks

    turns = user(film, "Who?"), assistant("Nobody."), user("Why?")
    follow_up, fetched = ask_cached(hybrid, *turns, **fields)
    ids = first["prompt_token_ids"]
    assert follow_up["prompt_token_ids"][: len(ids)] != ids, "the template must drop the markers"
    last_turn = len(ids) - ids[::-1].index(ids[0])
    assert (follow_up.cached_tokens, fetched) == (last_turn, 0)

    second, fetched = ask_cached(hybrid, user(film, "Where?"), **fields)
    assert not fetched and second.cached_tokens > first["media"][0]["tokens"]


def test_the_system_text_and_each_image_are_reused(hybrid):
    one, two, three = (image(scene(seed, (64, 64))) for seed in (1, 2, 3))
    hybrid.ask(BRIEF, user(one, two, "What?"), max_tokens=1)
    text, _ = ask_cached(hybrid, BRIEF, user("Hello"))
    ids = text["prompt_token_ids"]
    assert text.cached_tokens == ids.index(ids[0], 1) + 1
    assert ask_cached(hybrid, BRIEF, user(one, three, "What?"))[1] == 1


def test_each_choice_has_a_state_of_its_own(hybrid):
    message = user(image(scene(4)), "What?")
    [alone] = hybrid.ask(message, cache_salt="one", **SCORED)["choices"]
    choices = hybrid.ask(message, n=3, **SCORED)["choices"]
    assert [choice["logprobs"] for choice in choices] == [alone["logprobs"]] * 3
    assert value_of(hybrid.tiers[2], "tandem_decoder_state_slots", state="held") == 0
    assert value_of(hybrid.tiers[2], "tandem_decoder_state_slots", state="cached") >= 4


@pytest.mark.slow
def test_bits_do_not_depend_on_the_batch_the_chunks_or_preemption(hybrid_tiers, hybrid):
    flags = {"max_model_len": 256, "kv_cache_gb": 0.00014, "max_num_batched_tokens": 7}
    cramped = hybrid_tiers.server(hybrid.model, hybrid.tiers[1], **flags)
    check_invariance(hybrid, cramped, user(image(scene(5)), "What?"), temperature=0.9, seed=7)


@pytest.mark.slow
def test_an_answer_goes_on_after_a_failover(hybrid_tiers, hybrid):
    model, encoder, message = hybrid.model, hybrid.tiers[1], user(image(scene(6)), "What?")
    flags = {"encoder": encoder.address, "kv_cache_dtype": "int8"}
    decoders = [hybrid_tiers.start("decoder", model, **flags) for _ in range(2)]
    server = hybrid_tiers.before(model, encoder, decoders)
    server.ask(message, max_tokens=1)  # So the expected answer starts from a saved state.
    expected = server.ask(message, max_tokens=60).tokens
    with ExitStack() as stack:
        with holding() as held:
            chunks = stack.enter_context(server.stream(message, max_tokens=60, cache_salt=held))
            tokens = streamed_tokens([next(chunks), next(chunks)])
            [busy] = [decoder for decoder in decoders if decoder.state().open_requests]
            busy.process.kill()
        tokens += streamed_tokens(chunks)
    assert tokens == expected


@pytest.mark.slow
def test_more_requests_than_states_take_turns_with_the_same_bits(hybrid_tiers, hybrid):
    flags = {"state_cache_gb": 0.00021, "max_num_seqs": 8, "max_num_batched_tokens": 30}
    cramped = hybrid_tiers.server(hybrid.model, hybrid.tiers[1], **flags)
    assert "lets only 3 requests run" in cramped.tiers[2].log.read_text()
    chats = [(BRIEF, user(image(scene(8 + at % 3)), f"{at}?")) for at in range(8)]
    with ThreadPoolExecutor(len(chats)) as threads:
        replies = list(threads.map(lambda chat: cramped.ask(*chat, n=2, **SCORED), chats))
    for chat, reply in zip(chats, replies, strict=True):
        expected = hybrid.ask(*chat, **SCORED).choice["logprobs"]
        assert [choice["logprobs"] for choice in reply["choices"]] == [expected] * 2
    eventually(cramped.holds_nothing)


@pytest.mark.slow
def test_every_rank_restores_its_part_of_a_state(hybrid_tiers, hybrid):
    split = hybrid_tiers.server(hybrid.model, hybrid.tiers[1], tp=2)
    picture = image(scene(7))
    split.ask(user(picture, "Who?"), max_tokens=1)
    second, fetched = ask_cached(split, user(picture, "Where?"))
    assert not fetched and second.cached_tokens % BLOCK_TOKENS, "a partial block must be restored"


@pytest.mark.slow
def test_verify_passes(hybrid):
    assert results(verify(hybrid).stdout) == dict.fromkeys(DEFAULT_CASES, "ok")
