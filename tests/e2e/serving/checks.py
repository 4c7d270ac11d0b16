"""Promises that are checked on both the tiny model and the real one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tandem.verify.bounds import FLOAT32_BOUND
from tests.support.messages import user
from tests.support.tiers.cluster import eventually
from tests.support.tiers.cues import holding

SCORED = {"logprobs": True, "top_logprobs": 5}


def check_parity(server, reference, *messages, max_tokens=32, **fields):
    reply = server.ask(*messages, max_tokens=max_tokens, **SCORED, **fields)
    check_reply(reply, reference, *messages)
    return reply


def check_reply(reply, reference, *messages):
    """Prompt ids, greedy tokens and each step's top logprobs equal those of transformers."""
    inputs = reference.inputs_for(messages, reply)
    assert reply["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    tokens, logprobs = reference.generate(inputs, len(reply.tokens))
    assert reply.tokens == tokens
    expected = logprobs.topk(SCORED["top_logprobs"]).values.flatten().tolist()
    assert top_logprobs(reply) == pytest.approx(expected, abs=FLOAT32_BOUND)


def top_logprobs(reply):
    steps = reply.choice["logprobs"]["content"]
    return [top["logprob"] for step in steps for top in step["top_logprobs"]]


def check_invariance(roomy, cramped, message, **sampling):
    """`cramped` has another chunk size, and a cache of barely one context."""
    salts = iter(range(10**6))

    def ask(server, salt=None, max_tokens=48):
        salt = salt or f"{sampling} {next(salts)}"
        fields = {"logprobs": True, "top_logprobs": 3, "cache_salt": salt, **sampling}
        return server.ask(message, max_tokens=max_tokens, **fields)

    alone = ask(roomy, salt=f"{sampling}")
    assert alone.cached_tokens == 0

    after_a_hit = ask(roomy, salt=f"{sampling}")
    assert after_a_hit.cached_tokens > alone["usage"]["prompt_tokens"] - 17
    assert after_a_hit.bits == alone.bits

    assert ask(cramped).bits == alone.bits

    def chatter(number):
        story = user(f"Tell story {number}." * (1 + number % 3))
        return roomy.stream(story, max_tokens=4000, cache_salt=held)

    with holding() as held, ThreadPoolExecutor(8) as threads, ExitStack() as streams:
        list(threads.map(lambda number: streams.enter_context(chatter(number)), range(8)))
        among_others = ask(roomy)
        assert roomy.decoder_state().open_requests >= 8, "the others must have run throughout"
    assert among_others.bits == alone.bits
    eventually(roomy.holds_nothing)

    # Three start together, and outgrow the cache together.
    room = cramped.decoder_state().max_model_len - alone["usage"]["prompt_tokens"]
    before = cramped.decoder_state().preemptions
    with holding(until_there_are=3) as crowd, ThreadPoolExecutor(3) as threads:
        crowded = list(threads.map(lambda _: ask(cramped, crowd, room), range(3)))
    assert cramped.decoder_state().preemptions > before
    undisturbed = ask(roomy, salt=f"{sampling}", max_tokens=room)
    assert [reply.bits for reply in crowded] == [undisturbed.bits] * 3
