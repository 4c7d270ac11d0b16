"""The CPU sampler. tests/gpu/test_sampler.py compares the GPU sampler with it."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch

from tandem_core.errors import TandemError
from tandem_decoder.sampling.cpu import sample_all
from tandem_decoder.sampling.uniforms import uniforms
from tests.support.kernels.draws import draw_of

PROBABILITIES = [0.15, 0.5, 0.05, 0.3]
LOGITS = np.log(PROBABILITIES, dtype=np.float32) + 2


def choose(logits=LOGITS, **settings):
    [outcome] = sample_all(torch.tensor(logits)[None], [draw_of(**settings)]).wait()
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
def test_draws_follow_the_distribution_asked_for(sampling, weights):
    draws = 2000
    settings = {"temperature": 1} | sampling
    seeded = [draw_of(seed=seed, **settings) for seed in range(draws)]
    tokens = sample_all(torch.tensor(LOGITS).repeat(draws, 1), seeded).wait()
    counts = Counter(token.token_id for token in tokens)
    expected = np.divide(weights, sum(weights))
    assert set(counts) == set(np.flatnonzero(expected))
    four_deviations = 4 * 0.5 / draws**0.5
    assert [counts[t] / draws for t in range(4)] == pytest.approx(expected, abs=four_deviations)


def test_a_draw_depends_on_seed_choice_and_position_alone():
    def draw(seed=-1, choice=0, position=0, prompt=(2,)):
        flat = np.zeros(50_000, np.float32)
        return choose(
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
def test_penalties_and_biases_move_the_greedy_choice(settings, token):
    assert choose(**settings).token_id == token


def test_the_penalised_tokens_keep_up_with_a_growing_answer():
    rng, draw = random.Random(0), draw_of(prompt=[7, 3, 7], repetition_penalty=2)
    for _ in range(100):
        assert sorted(draw.sequence.unique_token_ids()) == sorted(set(draw.sequence.token_ids))
        assert draw.sequence.unique_token_ids().dtype == np.int64
        draw.sequence.token_ids += rng.choices(range(150), k=rng.choice([0, 1, 1, 3]))


def test_logprobs_are_the_models_own_whatever_was_chosen():
    token = choose(logit_bias={2: 9}, top_logprobs=2)
    assert np.exp(token.logprob) == pytest.approx(0.05)
    assert [likely.token_id for likely in token.top_logprobs] == [1, 3]
    assert np.exp([likely.logprob for likely in token.top_logprobs]) == pytest.approx([0.5, 0.3])


def test_logits_that_are_not_finite_are_an_error_for_their_own_request():
    logits = torch.tensor([[0, torch.nan], [0, 1], [torch.inf, 0]])
    draws = [draw_of(temperature=0.01, top_p=0.5, top_logprobs=1)] * 3
    first, second, third = sample_all(logits, draws).wait()
    assert "NaN" in str(first) and isinstance(third, TandemError)
    assert second.token_id == 1


def test_seeded_answers_are_those_of_the_first_release():
    flat = np.zeros(50_000, np.float32)
    keys = [(0, 0, 0), (7, 1, 2), (-1, 3, 40)]
    tokens = [
        choose(flat, seed=seed, choice=choice, answer=[0] * position, temperature=1).token_id
        for seed, choice, position in keys
    ]
    assert tokens == [31848, 46150, 23860]


@pytest.mark.parametrize(
    ("filters", "tokens"),
    [
        ({"top_k": 300}, [2681, 1889, 956]),
        ({"top_p": 0.5}, [3049, 2372, 1071]),
        ({"top_k": 900, "top_p": 0.9, "min_p": 0.7}, [3187, 2556, 1301]),
    ],
)
def test_seeded_answers_stay_the_same_where_filters_cut_through_ties(filters, tokens):
    tied = (np.arange(5000) * 7919 % 23 / 4).astype(np.float32)
    chosen = [choose(tied, seed=seed, temperature=0.8, **filters) for seed in range(3)]
    assert [each.token_id for each in chosen] == tokens


def test_a_batchs_random_numbers_equal_those_of_one_generator_for_each():
    seeds = [0, 1, 2**32 - 1, 2**32, 2**63, 2**64 - 1, 0x0123456789ABCDEF]
    keys = list(itertools.product(seeds, [0, 127, 2**32 - 1], [*range(40), 2**24]))
    expected = [np.random.default_rng(list(key)).random() for key in keys]
    assert uniforms(*np.array(keys, np.uint64).T).tolist() == expected
