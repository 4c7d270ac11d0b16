"""No tenant or request keeps another waiting for more than a few steps."""

import itertools
import random
from collections import Counter

import pytest

from tandem_core.runtime.fairness import Owner
from tests.decoder.scheduling.simulation import Request, Simulation, text

_numbers = itertools.count(10)


class Server(Simulation):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.preempted, self.computed = [], Counter()
        self.scheduler.on_preemption = self.preempted.append

    def send(self, tenant, prompt=20, answer=500, n=1, resumed=0):
        """Returns the request's first choice."""
        number = next(_numbers)
        owner, tokens = Owner(tenant.encode(), str(number)), text(*[number] * prompt)
        choices = [Request(tokens, answer_tokens=answer, owner=owner) for _ in range(n)]
        for choice in choices:
            choice.token_ids += [0] * resumed
            self.submit(choice)
        return choices[0]

    def steps(self, count):
        for _ in range(count):
            self.step()

    def steps_to_first_token(self, request):
        for count in range(1, 200):
            self.step()
            if request.num_output_tokens:
                return count
        pytest.fail("The request is starving.")

    def running(self):
        return Counter(each.owner.tenant.decode() for each in self.scheduler.running)

    def _compute(self, chunk):
        """The other tests check the cache's contents, which takes long."""
        self.computed[chunk.sequence.owner.tenant.decode()] += chunk.end - chunk.start


@pytest.fixture(autouse=True)
def _cheap_tokens(monkeypatch):
    monkeypatch.setattr(Request, "histories", lambda _: [0])


FLOODS = {
    "long answers in every slot": (999, 256, {}),
    "n=128": (999, 1, {"n": 128}),
    "long prompts": (999, 30, {"prompt": 3000, "answer": 1}),
    "answers that fill the KV cache": (40, 30, {"prompt": 150, "answer": 400}),
    "forged resumes": (999, 256, {"resumed": 300}),
}


@pytest.mark.parametrize(("blocks", "count", "fields"), FLOODS.values(), ids=FLOODS)
def test_a_short_text_starts_within_two_steps_of_any_flood(blocks, count, fields):
    server = Server(blocks, mixed_prefill_budget=64)
    for _ in range(count):
        server.send("a", **fields)
    for _ in range(10):
        server.steps(7)
        short = server.send("b", prompt=50, answer=3)
        server.send("a", **fields | {"n": 1})
        assert server.steps_to_first_token(short) <= 2
        server.steps(2)
        assert short not in server.open and short not in server.preempted
        server.check_every_block_is_accounted_for()


def test_without_keys_many_choices_do_not_hold_up_another_request():
    server = Server(999, mixed_prefill_budget=64)
    server.send("", n=128)
    server.steps(20)
    assert server.running() == {"": 8}
    assert server.steps_to_first_token(server.send("")) == 1
    server.send("", n=128)
    server.steps(20)
    choices = Counter(each.owner for each in server.scheduler.running)
    assert sorted(choices.values()) == [1, 3, 4] and len(server.preempted) == 4


def test_a_lone_tenant_has_every_slot_and_its_requests_never_preempt_each_other():
    server = Server(999)
    requests = [server.send("a", answer=100) for _ in range(20)]
    server.steps(99)
    assert server.scheduler.running == requests[:8] and not server.preempted


def test_tenants_get_equal_slots_and_the_preempted_lose_less_than_a_block():
    server = Server(999, max_running=12)
    for tenant in "abc":
        for _ in range(20):
            server.send(tenant)
        server.steps(30)
    assert server.running() == {"a": 4, "b": 4, "c": 4} and len(server.preempted) == 10
    assert not server.scheduler.preemptions, "the metric is for a KV cache that is too small"
    for request in [each for each in server.open if each.owner.tenant != b"a"]:
        server.close(request)
    before = server.computed["a"]
    server.step()
    assert server.running() == {"a": 12} and server.computed["a"] - before <= 4 + 8 * 16


def test_tenants_get_equal_parts_of_a_step_however_many_prompts_they_have():
    server = Server(999, token_budget=90)
    for tenant, count in {"a": 9, "b": 1, "c": 2}.items():
        for _ in range(count):
            server.send(tenant, prompt=600)
    server.steps(10)
    assert server.computed == {"a": 300, "b": 300, "c": 300}


def test_the_step_that_ends_a_short_prompt_has_little_of_another_tenants_long_one():
    server = Server(999, mixed_prefill_budget=64)
    server.send("a", prompt=3000)
    server.step()
    assert server.steps_to_first_token(server.send("b", prompt=40)) == 1
    assert server.computed == {"a": 256 + 40, "b": 40}


def test_more_tenants_than_slots_take_turns_in_time_slices():
    server = Server(999, max_running=1)
    requests = [server.send(tenant, prompt=8) for tenant in "abc"]
    server.steps(3 * 33)
    assert [each.num_output_tokens for each in requests] == [33, 33, 33]
    assert server.preempted == requests[:2]


def test_a_prompt_that_needs_the_whole_cache_is_not_starved_by_short_ones():
    server = Server(40)
    server.send("a", answer=5)
    server.step()
    large = server.send("b", prompt=635, answer=1)
    for _ in range(12):
        server.send("a", answer=5)
        server.step()
    assert large.num_output_tokens == 1


@pytest.mark.parametrize(
    ("blocks", "most_work"), [(200, 1.2), (999, 1.02)], ids=["blocks", "slots"]
)
def test_several_floods_share_the_decoder_and_compute_little_twice(blocks, most_work):
    rng, server, sent = random.Random(0), Server(blocks, max_running=16), []
    prompts = {"a": (10, 40), "b": (200, 400), "c": (10, 400)}
    for _ in range(2000):
        waiting = {each.owner.tenant.decode() for each in server.scheduler.waiting}
        for tenant in sorted(prompts.keys() - waiting):
            sent.append(server.send(tenant, rng.randint(*prompts[tenant]), rng.randint(10, 150)))
        server.step()
    finished = Counter(each.owner.tenant for each in sent if each not in server.open)
    needed = sum(len(each.token_ids) for each in sent)
    assert min(finished.values()) >= 20 and len(finished) == 3
    assert server.computed.total() < most_work * needed and len(server.preempted) < len(sent)
