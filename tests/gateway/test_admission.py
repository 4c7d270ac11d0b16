"""The rules of the gateway's memory limit, and of a key's tokens."""

import asyncio
import itertools
from contextlib import suppress

import pytest

from tandem_core.errors import Overloaded, RateLimited
from tandem_core.runtime import memory
from tandem_gateway import admission
from tandem_gateway.admission import Charge, KeyLimits, Ledger
from tandem_gateway.api import first_messages
from tandem_gateway.api.first_messages import FirstMessages
from tests.support.patience import PATIENCE_S

MB = 10**6


def admit(ledger, label, size=0, *, is_resumed=False, **limits):
    charge = Charge(ledger, label, KeyLimits(**limits), 1000 * MB, is_resumed)
    charge.open(size)
    return charge


def fill(ledger, label, size, **options):
    """Returns the megabytes that the key has when it is first refused."""
    with suppress(Overloaded):
        while True:
            admit(ledger, label, size, **options)
    return ledger.bytes[label] // MB


def test_one_key_can_use_the_limit_but_cannot_keep_the_others_out():
    ledger = Ledger()
    assert [fill(ledger, label, MB) for label in "abc"] == [999, 111, 12]
    for label in "defghi":
        fill(ledger, label, 1000)
        assert ledger.requests[label] > 0
    assert ledger.total_bytes < 1130 * MB


def test_resumed_answers_get_a_quarter_more():
    ledger = Ledger()
    assert (fill(ledger, "a", MB), fill(ledger, "a", MB, is_resumed=True)) == (999, 1249)


def test_a_large_request_counts_in_full_and_one_over_the_limit_runs_alone():
    ledger = Ledger()
    first = admit(ledger, "a", 600 * MB)
    with pytest.raises(Overloaded):
        admit(ledger, "a", 600 * MB)
    first.set_body_size(2000 * MB)
    first.close()
    assert (ledger.total_bytes, ledger.requests["a"]) == (0, 0)


def test_when_arriving_grpc_messages_fill_the_memory_each_key_keeps_two(monkeypatch):
    async def scenario():
        arrived = asyncio.Event()
        calls = [asyncio.create_task(messages.receive(label, arrived.wait)) for label in "aaabb"]
        await asyncio.wait(calls, timeout=PATIENCE_S, return_when=asyncio.FIRST_COMPLETED)
        arrived.set()
        return await asyncio.gather(*calls, return_exceptions=True)

    messages = FirstMessages(250 * MB)
    monkeypatch.setattr(memory, "resident_bytes", itertools.count(0, 100 * MB).__next__)
    outcomes = asyncio.run(scenario())
    assert [isinstance(each, Overloaded) for each in outcomes] == [0, 0, 1, 0, 0]


def test_after_a_large_grpc_message_a_key_receives_two_at_a_time(monkeypatch):
    async def read():
        reading.append(None)
        await asyncio.sleep(0)
        at_once.append(len(reading))
        reading.pop()
        return 60 * MB

    async def scenario():
        for _ in range(2):
            at_once.clear()
            await asyncio.gather(*(messages.receive("a", read) for _ in range(5)))
            most.append(max(at_once))

    messages, reading, at_once, most = FirstMessages(250 * MB), [], [], []
    for name in ("_TAKE_TURNS_FOR_S", "_TURN_S"):
        monkeypatch.setattr(first_messages, name, PATIENCE_S)
    asyncio.run(scenario())
    assert most == [5, 2]


def test_tokens_refill_evenly_and_a_refused_prompt_costs_nothing(monkeypatch):
    def spend(prompt, answer, error=None):
        generated = 0
        with charge.spending_tokens(prompt, lambda: generated):
            generated = answer
            if error:
                raise error

    async def scenario():
        nonlocal now
        with pytest.raises(Overloaded, match="full"):
            spend(5000, 0, Overloaded("full"))
        spend(500, 99)
        spend(1, 100)
        with pytest.raises(RateLimited) as caught:
            spend(1, 1)
        assert caught.value.retry_after_s == pytest.approx(10)
        now += 10.01
        spend(1, 1)

    now, charge = 0, admit(Ledger(), "a", tokens_per_minute=600)
    monkeypatch.setattr(admission, "time", type("Clock", (), {"monotonic": lambda: now}))
    asyncio.run(scenario())
