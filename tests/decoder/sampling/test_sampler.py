import random
from collections import Counter

import numpy as np
import pytest
import torch

from tandem_core.errors import TandemError
from tandem_core.v1.decoder_pb2 import PromptSegment
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.sampling import cpu, gpu
from tandem_decoder.scheduling.prompt import Prompt
from tandem_decoder.scheduling.sequence import Sequence

PROBABILITIES = [0.15, 0.5, 0.05, 0.3]
LOGITS = np.log(PROBABILITIES, dtype=np.float32) + 2


both_samplers = pytest.mark.parametrize("module", [cpu, gpu], ids=["host", "device"])


def draw_of(prompt=(2,), answer=(), choice=0, allowed=None, **sampling):
    sequence = Sequence(Prompt.of([PromptSegment(tokens={"token_ids": prompt})]), b"", (), answer)
    return cpu.Draw(Sampling(**sampling), choice, sequence, allowed)


def choose(module, logits=LOGITS, **settings):
    [outcome] = module.sample_all(torch.tensor(logits)[None], [draw_of(**settings)])
    return outcome


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, np.square(PROBABILITIES)),
        ({"top_k": 2}, [0, 0.5, 0, 0.3]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.81}, [0.15, 0.5, 0, 0.3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.5}, [0, 0.5, 0, 0.3]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
    ],
)
@both_samplers
def test_draws_follow_the_distribution_asked_for(module, sampling, weights):
    draws = 2000
    settings = {"temperature": 1} | sampling
    seeded = [draw_of(seed=seed, **settings) for seed in range(draws)]
    tokens = module.sample_all(torch.tensor(LOGITS).repeat(draws, 1), seeded)
    counts = Counter(token.token_id for token in tokens)
    expected = np.divide(weights, sum(weights))
    assert set(counts) == set(np.flatnonzero(expected))
    four_deviations = 4 * 0.5 / draws**0.5
    assert [counts[t] / draws for t in range(4)] == pytest.approx(expected, abs=four_deviations)


def test_a_draw_depends_on_seed_choice_and_position_alone():
    def draw(seed=-1, choice=0, position=0, prompt=(2,)):
        flat = np.zeros(50_000, np.float32)
        return choose(
            cpu,
            flat,
            prompt=prompt,
            answer=[0] * position,
            choice=choice,
            seed=seed,
            temperature=1,
        ).token_id

    assert draw() == draw(prompt=(1, 2, 3))
    assert len({draw(), draw(seed=1), draw(choice=1), draw(position=1)}) == 4


@pytest.mark.parametrize(
    ("settings", "token"),
    [
        ({}, 1),
        ({"logit_bias": {2: 3}}, 2),
        ({"prompt": [1], "repetition_penalty": 2}, 3),
        ({"prompt": [1], "repetition_penalty": 2, "logits": LOGITS - 2}, 3),
        ({"prompt": [1], "presence_penalty": 2}, 1),
        ({"answer": [1], "presence_penalty": 0.6}, 3),
        ({"answer": [1, 1], "presence_penalty": 0.3}, 1),
        ({"answer": [1, 1], "frequency_penalty": 0.3}, 3),
        ({"stop_token_ids": [1], "min_tokens": 1}, 3),
        ({"stop_token_ids": [1], "min_tokens": 1, "answer": [0]}, 1),
    ],
)
@both_samplers
def test_penalties_and_biases_move_the_greedy_choice(module, settings, token):
    assert choose(module, **settings).token_id == token


def test_the_penalised_tokens_keep_up_with_a_growing_answer():
    rng, draw = random.Random(0), draw_of(prompt=[7, 3, 7], repetition_penalty=2)
    for _ in range(100):
        assert sorted(draw.seen_tokens()) == sorted(set(draw.sequence.token_ids))
        assert draw.seen_tokens().dtype == np.int64
        draw.sequence.token_ids += rng.choices(range(150), k=rng.choice([0, 1, 1, 3]))


@both_samplers
def test_logprobs_are_the_models_own_whatever_was_chosen(module):
    token = choose(module, logit_bias={2: 9}, top_logprobs=2)
    assert np.exp(token.logprob) == pytest.approx(0.05)
    assert [likely.token_id for likely in token.top_logprobs] == [1, 3]
    assert np.exp([likely.logprob for likely in token.top_logprobs]) == pytest.approx([0.5, 0.3])


@both_samplers
def test_logits_that_are_not_finite_are_an_error_for_their_own_request(module):
    logits = torch.tensor([[0, torch.nan], [0, 1], [torch.inf, 0]])
    draws = [draw_of(temperature=0.01, top_p=0.5, top_logprobs=1)] * 3
    first, second, third = module.sample_all(logits, draws)
    assert "NaN" in str(first) and isinstance(third, TandemError)
    assert second.token_id == 1


def test_the_device_chooses_as_the_host_does_in_a_mixed_batch_and_alone():
    rng, vocabulary = random.Random(0), 3001
    options = {
        "temperature": [0, 0.3, 1, 1e308],
        "top_k": [None, -1, 1, 40],
        "top_p": [None, 0.2, 0.95, 1],
        "min_p": [None, 0.1, 1],
        "repetition_penalty": [None, 1.5],
        "frequency_penalty": [None, 0.7],
        "logit_bias": [None, {5: 8, 7: -100}],
        "top_logprobs": [None, 0, 3, 20],
        "allowed": [None, np.arange(vocabulary) % 3 == 1],
        "min_tokens": [0, 99],
    }
    draws = [
        draw_of(
            prompt=rng.choices(range(vocabulary), k=300),
            answer=rng.choices(range(9), k=rng.randrange(20)),
            seed=seed,
            stop_token_ids=range(0, vocabulary, 2),
            **{name: rng.choice(values) for name, values in options.items()},
        )
        for seed in range(150)
    ]
    logits = 3 * torch.randn(len(draws), vocabulary, generator=torch.manual_seed(0))
    together = gpu.sample_all(logits, draws)
    for ours, theirs in zip(together, cpu.sample_all(logits, draws), strict=True):
        assert ours.token_id == theirs.token_id
        assert ours.HasField("logprob") == theirs.HasField("logprob")
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
        assert {top.token_id: top.logprob for top in ours.top_logprobs} == pytest.approx(
            {top.token_id: top.logprob for top in theirs.top_logprobs}, abs=1e-5
        )
    for row, draw in enumerate(draws):
        assert gpu.sample_all(logits[[row]], [draw]) == [together[row]]
