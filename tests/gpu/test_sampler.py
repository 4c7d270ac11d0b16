"""The GPU sampler, against the CPU's."""

import random

import numpy as np
import pytest
import torch

from tandem_decoder.sampling import cpu, gpu
from tandem_decoder.sampling.draws import NotFinite
from tests.support.kernels.draws import draw_of


@pytest.fixture
def vocabulary(device, monkeypatch):
    """It spans several tiles, and does not fill the last. The interpreter needs a small one."""
    if device.type == "cuda":
        return 152_063
    monkeypatch.setattr(gpu, "_ADJUSTED_TILE", 256)
    monkeypatch.setattr(gpu, "_MAX_CHOSEN_TILE", 128)
    return 301


def random_draws(count, vocabulary):
    rng = random.Random(0)
    options = {
        "temperature": [0, 0.3, 1, 1e308],
        "top_k": [None, -1, 1, 40],
        "top_p": [None, 1e-9, 0.2, 0.95, 1],
        "min_p": [None, None, 0.1, 1],
        "repetition_penalty": [None, 0.8, 1.5],
        "presence_penalty": [None, 0.5],
        "frequency_penalty": [None, 0.7],
        "logit_bias": [None, {5: 8, 7: -100}],
        "top_logprobs": [None, 0, 3, 20],
        "allowed": [None, np.arange(vocabulary) % 3 == 1, np.arange(vocabulary) < 9],
        "min_tokens": [0, 99],
    }
    return [
        draw_of(
            prompt=rng.choices(range(vocabulary), k=100),
            answer=rng.choices(range(9), k=rng.randrange(20)),
            seed=seed - 3,
            choice=seed % 2,
            stop_token_ids=range(0, 100, 2),
            **{name: rng.choice(values) for name, values in options.items()},
        )
        for seed in range(count)
    ]


def random_logits(rows, vocabulary):
    """They are rounded, so that many tokens tie, as they do in 16 bits."""
    logits = (12 * torch.randn(rows, vocabulary, generator=torch.manual_seed(rows))).round() / 4
    # Few tokens have any weight. Among many, a rounding error could change the choice.
    logits[:, 300:-1] -= 40
    return logits


def assert_same(ours, theirs):
    assert [token.token_id for token in ours] == [token.token_id for token in theirs]
    for our, their in zip(ours, theirs, strict=True):
        assert our.HasField("logprob") == their.HasField("logprob")
        assert our.logprob == pytest.approx(their.logprob, abs=1e-5)
        tops = list(zip(our.top_logprobs, their.top_logprobs, strict=True))
        assert all(left.token_id == right.token_id for left, right in tops)
        assert all(abs(left.logprob - right.logprob) < 1e-5 for left, right in tops)


def test_the_gpu_chooses_as_the_cpu_does_in_a_mixed_batch_and_alone(device, vocabulary):
    draws, logits = random_draws(80, vocabulary), random_logits(80, vocabulary)
    sampler = gpu.GpuSampler(device, vocabulary, len(draws))
    sampled = sampler(logits.to(device), draws)
    together = sampled.wait()
    assert_same(together, cpu.sample_all(logits, draws).wait())
    assert sampled.on_gpu.tolist() == [token.token_id for token in together]
    for row in range(0, len(draws), 5):
        assert sampler(logits[[row]].to(device), [draws[row]]).wait() == [together[row]]


def test_penalties_follow_answers_that_join_pause_and_repeat_a_step(device, vocabulary):
    rng, logits = random.Random(0), random_logits(1, vocabulary)
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 0.11, "frequency_penalty": 0.37}
    draws = [draw_of(prompt=[n, int(logits.argmax())], **penalties) for n in range(4)]
    sampler = gpu.GpuSampler(device, vocabulary, 3)
    batch = []
    for step in range(24):
        batch = rng.sample(draws, 3) if step % 4 == 0 else batch[::-1]
        rows = logits.repeat(3, 1)
        tokens = sampler(rows.to(device), batch).wait()
        assert_same(tokens, cpu.sample_all(rows, batch).wait())
        if step % 7 != 5:  # Otherwise the step is lost, as in a preemption.
            for draw, token in zip(batch, tokens, strict=True):
                draw.sequence.token_ids.append(token.token_id)
    answers = [draw.sequence.token_ids[2:] for draw in draws]
    assert all(1 < len(set(answer)) < len(answer) for answer in answers)


@pytest.mark.parametrize("filters", [{"top_k": 7}, {"top_p": 0.021}, {"top_k": 9, "top_p": 0.7}])
def test_among_equal_tokens_the_filters_keep_the_first(device, vocabulary, filters):
    logits = torch.zeros(24, vocabulary)
    logits[:, 300:] = -99
    draws = [draw_of(temperature=1, seed=seed, **filters) for seed in range(len(logits))]
    tokens = gpu.GpuSampler(device, vocabulary, len(draws))(logits.to(device), draws).wait()
    assert {token.token_id for token in tokens} == set(range(7))


def test_logits_that_are_not_finite_are_an_error_for_their_own_request(device, vocabulary):
    logits = torch.zeros(4, vocabulary)
    logits[0, -1], logits[1, 1], logits[2, 0], logits[3, 5] = torch.nan, 9, torch.inf, -torch.inf
    allowed = np.arange(vocabulary) < 3  # The mask must not hide the fault.
    draws = [draw_of(temperature=0.01, top_p=0.5, top_logprobs=1, allowed=allowed) for _ in logits]
    outcomes = gpu.GpuSampler(device, vocabulary, 4)(logits.to(device), draws).wait()
    assert [isinstance(outcome, NotFinite) for outcome in outcomes] == [True, False, True, True]
    assert outcomes[1].token_id == 1
