"""`map` of Client and of AsyncClient. Every test runs on both."""

import asyncio
import itertools
from contextlib import closing

import numpy as np
import pytest

import tandem
from tandem.client import mapping
from tandem.client.target import Target
from tests.support.messages import scene, user
from tests.support.tiers.cluster import eventually
from tests.support.tiers.cues import holding

USUAL = {"max_tokens": 4, "ignore_eos": True, "detail": "low"}


@pytest.fixture(params=["blocking", "asyncio"])
def map_over(request, client):
    def over_asyncio(items, **options):
        own = tandem.AsyncClient(client.address)
        with asyncio.Runner() as runner:
            answers = own.map(items, **options)

            async def following():
                return await anext(answers, None)

            async def close():
                await answers.aclose()
                await own.close()

            try:
                while (answer := runner.run(following())) is not None:
                    yield answer
            finally:
                runner.run(close())

    return client.map if request.param == "blocking" else over_asyncio


def test_answers_come_in_order_and_a_failure_takes_its_items_place(map_over, client, capsys):
    items = [
        {"messages": [user("Slow")], "max_tokens": 40},
        ("Hi", "missing.png"),
        ("Hi", b"not a picture"),
        ("Hi", scene(1), scene(2)),
        [user("Hello")],
        "Hi",
    ]
    slow, missing, refused, *others = map_over(items, progress=True, **USUAL)
    assert slow.usage.completion_tokens == 40
    assert type(missing) is type(refused) is tandem.InvalidMedia
    expected = client.ask(*items[3], **USUAL), *(client.ask(each, **USUAL) for each in items[4:])
    assert [each.choices for each in others] == [each.choices for each in expected]
    bar = capsys.readouterr().err
    assert "6/6" in bar and "failed=2" in bar


def test_an_iterator_may_reuse_its_array(map_over, client):
    def from_a_camera():
        frame = np.array(scene())
        for seed in range(4):
            frame[:] = scene(seed)
            yield "Hi", frame

    assert [answer.choices for answer in map_over(from_a_camera(), **USUAL)] == [
        client.ask("Hi", scene(seed), **USUAL).choices for seed in range(4)
    ]


def test_an_endless_input_is_read_as_needed_and_closing_cancels(map_over, server):
    numbers = itertools.count()
    with holding() as salt:
        held = {"messages": "Hi", "cache_salt": salt, "max_tokens": 3500}
        items = ("Hi" if number == 0 else held for number in numbers)
        with closing(map_over(items, concurrency=3, **USUAL)) as answers:
            assert next(answers).usage.completion_tokens == 4
        assert next(numbers) <= 3
        eventually(server.holds_nothing)


def test_few_answers_pile_up_behind_a_slow_one(map_over):
    numbers = itertools.count()
    slow = {"messages": "Hi", "max_tokens": 200}
    items = (slow if number == 0 else ("Hi", "missing.png") for number in numbers)
    with closing(map_over(items, concurrency=2, **USUAL)) as answers:
        assert next(answers).usage.completion_tokens == 200
    assert next(numbers) <= 8


def test_an_iterator_that_raises_loses_no_earlier_answer(map_over):
    def items():
        yield from ("One", "Two")
        raise KeyError("the caller's own")

    answers = []
    with pytest.raises(KeyError):
        answers.extend(map_over(items(), **USUAL))
    assert [answer.usage.completion_tokens for answer in answers] == [4, 4]


@pytest.mark.parametrize(
    ("items", "options", "words"),
    [("Hi", {}, "many prompts"), ([], {"concurrency": 0}, "1 or more"), ([], {"sed": 1}, "seed")],
)
def test_a_mistake_that_would_fail_every_item_raises(map_over, items, options, words):
    with pytest.raises(tandem.InvalidRequest, match=words):
        list(map_over(items, **options))


def test_its_calls_wait_for_a_full_server():
    route, _ = mapping.prepare(Target("127.0.0.1:1", None, None, None, None), "Hi", {})
    assert route.prepare_retry(tandem.Overloaded("full", retry_after_s=5)) >= 5
