from collections import Counter

import numpy as np
import pytest

from tandem_core.errors import TandemError
from tandem_core.v1.decoder_pb2 import PromptSegment
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.prompt import Prompt
from tandem_decoder.sampler import sample
from tandem_decoder.sequence import Sequence

PROBABILITIES = [0.15, 0.5, 0.05, 0.3]
LOGITS = np.log(PROBABILITIES, dtype=np.float32) + 2


def choose(prompt=(2,), answer=(), logits=LOGITS, choice=0, **sampling):
    sequence = Sequence(Prompt.of([PromptSegment(tokens={"token_ids": prompt})]), b"", (), answer)
    return sample(logits, Sampling(**sampling), choice, sequence)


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
    counts = Counter(choose(seed=seed, **settings).token_id for seed in range(draws))
    expected = np.divide(weights, sum(weights))
    assert set(counts) == set(np.flatnonzero(expected))
    four_deviations = 4 * 0.5 / draws**0.5
    assert [counts[t] / draws for t in range(4)] == pytest.approx(expected, abs=four_deviations)


def test_a_draw_depends_on_seed_choice_and_position_alone():
    def draw(seed=-1, choice=0, position=0, prompt=(2,)):
        flat = np.zeros(50_000, np.float32)
        return choose(prompt, [0] * position, flat, choice, seed=seed, temperature=1).token_id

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


def test_logprobs_are_the_models_own_whatever_was_chosen():
    token = choose(logit_bias={2: 9}, top_logprobs=2)
    assert np.exp(token.logprob) == pytest.approx(0.05)
    assert [likely.token_id for likely in token.top_logprobs] == [1, 3]
    assert np.exp([likely.logprob for likely in token.top_logprobs]) == pytest.approx([0.5, 0.3])


def test_logits_that_are_not_finite_are_an_error_and_not_a_token():
    with pytest.raises(TandemError, match="NaN"):
        choose(logits=np.array([0, np.nan], np.float32))
