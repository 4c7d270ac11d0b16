"""Where a model with states can reuse a prefix."""

import pytest

from tests.decoder.scheduling.simulation import Request, Simulation, shared, span, text


def chat(handle=b"cat", question=7, **fields):
    """The system text ends after 5 tokens, the picture after 25, and the last turn after 55."""
    picture = shared(span(handle, 20))
    last_turn = shared(text(*[question] * 30))
    return Request(shared(text(*[1] * 5)), picture, last_turn, text(2, 3), **fields)


@pytest.mark.parametrize(
    ("second", "cached"),
    [(chat(), 55), (chat(question=8), 25), (chat(b"dog"), 5), (chat(namespace=b"other"), 0)],
    ids=["same", "other question", "other pixels", "other namespace"],
)
def test_a_prefix_is_reused_up_to_the_last_saved_state(second, cached):
    simulation = Simulation(16, slots=8)
    simulation.run(chat())
    assert simulation.run(second) == cached
    assert bool(second.fetched) == (cached < 25)


def test_choices_that_arrive_together_compute_their_prompt_once():
    simulation = Simulation(32, token_budget=40, slots=8)
    for _ in range(3):
        simulation.submit(chat())
    chunks = []
    while simulation.open:
        chunks += simulation.step().chunks
    assert sum(chunk.end - chunk.start for chunk in chunks) == 57 + 2 + 2


def test_a_long_shared_text_is_reused_from_its_third_prompt():
    simulation = Simulation(32, slots=8)
    prompts = [Request(text(*[1] * 100), text(*[question] * 20)) for question in (2, 3, 4)]
    assert list(map(simulation.run, prompts)) == [0, 0, 96]


def test_a_prompt_with_many_images_leaves_other_states_saved():
    simulation = Simulation(64, slots=12)
    simulation.run(chat())
    simulation.run(Request(*(shared(span(bytes([number]), 4)) for number in range(30))))
    assert simulation.run(chat()) == 55


def test_a_state_whose_blocks_were_evicted_is_not_used():
    simulation = Simulation(4, slots=8)
    simulation.run(chat())
    simulation.run(Request(text(*[9] * 60)))
    assert simulation.run(chat()) == 5


def run_short_prompts(simulation, tokens):
    """Each saves one state, and caches no block."""
    for token in tokens:
        simulation.run(Request(text(token, token)))


def test_blocks_that_were_computed_again_for_lack_of_a_state_count_as_recently_used():
    simulation = Simulation(10, slots=8)
    simulation.run(chat())
    run_short_prompts(simulation, range(10, 18))
    simulation.run(Request(text(*[8] * 49)))
    assert simulation.run(chat()) == 0
    simulation.run(Request(text(*[9] * 100)))  # It evicts three blocks.
    assert simulation.run(chat()) == 55


def test_a_state_that_outlived_its_blocks_counts_as_recently_used_when_they_are_back():
    simulation = Simulation(4, slots=6)
    simulation.run(chat())
    simulation.run(Request(text(*[9] * 60)))
    assert simulation.run(chat()) == 5
    run_short_prompts(simulation, range(10, 13))
    assert simulation.run(chat()) == 55


def test_a_state_ages_from_the_end_of_its_answer():
    simulation = Simulation(16, slots=8)
    answering = simulation.submit(chat(answer_tokens=9))
    for token in range(10, 13):
        simulation.step()
        simulation.submit(Request(text(token, token)))
    while answering in simulation.open:
        simulation.step()
    run_short_prompts(simulation, range(13, 17))
    assert simulation.run(chat()) == 55
