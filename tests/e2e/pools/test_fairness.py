"""While one API key fills every slot, queue and memory, another key is served."""

import copy

import httpx
import pytest

from tandem_gateway.auth import ApiKeys
from tests.support.messages import image, scene, user
from tests.support.models.tiny_model import WIDTH
from tests.support.tiers.cluster import PATIENCE_S, PLAIN_HTTP, eventually
from tests.support.tiers.cues import holding
from tests.support.tiers.fleet import Fleet

KEYS = ALICE, BOB = "alice-5d1e07", "bob-2b94c3"
SLOTS, QUEUE = 4, 6
TILE_BYTES, TILES = 16 * WIDTH * 2, 30  # A photo has 13 tiles, so the memory holds two.
LONG = {"max_tokens": 150, "logprobs": True, "temperature": 1, "seed": 7}


@pytest.fixture(scope="module")
def _fleet(tiers, tiny, tmp_path_factory):
    decoder = {"max_num_seqs": SLOTS, "max_queued_requests": QUEUE}
    decoder["embedding_budget_gb"] = TILES * TILE_BYTES / 1e9
    folder, gateway = tmp_path_factory.mktemp("faults"), {"api_key": ",".join(KEYS)}
    fleet = Fleet(tiers, tiny, folder, 1, decoder=decoder, gateway=gateway)
    yield fleet
    fleet.stop()


@pytest.fixture
def fleet(_fleet):
    yield _fleet
    _fleet.heal()
    eventually(_fleet.holds_nothing)


def with_key(fleet, key):
    server, headers = copy.copy(fleet.servers[0]), {"authorization": f"Bearer {key}"}
    server.http = httpx.Client(
        base_url=server.url, headers=headers, timeout=PATIENCE_S, **PLAIN_HTTP
    )
    return server


def private_salt(key, salt):
    return ApiKeys(key).authenticate([f"Bearer {key}"]).private_salt(salt)


def wait_for_queues(tier, *phrases):
    eventually(lambda: all(map(tier.dump().__contains__, phrases)))


def test_a_key_that_fills_the_decoder_delays_no_other_and_no_answer_changes(
    fleet, server, salt, meanwhile
):
    alice, bob = with_key(fleet, ALICE), with_key(fleet, BOB)
    texts = [user(f"Story {number}") for number in range(SLOTS)]
    photos = [user(image(scene(700 + number))) for number in range(QUEUE + 1)]
    with holding(private_salt(ALICE, salt)):
        flood = [meanwhile(alice.ask, text, cache_salt=salt, **LONG) for text in texts]
        wait_for_queues(fleet.decoders[0], " 0 before their first token", f" {SLOTS} running")
        flood += [meanwhile(alice.ask, photo, **LONG) for photo in photos[:QUEUE]]
        wait_for_queues(fleet.decoders[0], f" {QUEUE} before their first token", " 2 waiting")
        for message in (user("Hi"), photos[-1]):
            refusal = alice.refusal(user("Hi"), status=429, cache_salt="makes no new tenant")
            assert "--max-queued-requests" in refusal["message"]
            assert bob.ask(message, logprobs=True).bits == server.ask(message, logprobs=True).bits
        assert not any(each.done() for each in flood)
    for message, asked in zip(texts + photos, flood, strict=False):
        assert asked.result(PATIENCE_S).bits == server.ask(message, **LONG).bits


def test_many_choices_are_one_request_in_the_queue_and_in_the_slots(fleet, server, salt, meanwhile):
    alice, message, fields = with_key(fleet, ALICE), user("Story"), LONG | {"n": 16}
    fields["max_tokens"] = 60
    with holding(private_salt(ALICE, salt)):
        many = meanwhile(alice.ask, message, cache_salt=salt, **fields)
        eventually(lambda: alice.decoder_state().open_requests == 16)
        assert alice.ask(user("Hi")).tokens == server.ask(user("Hi")).tokens
        assert alice.decoder_state().open_requests >= 16
    assert many.result(PATIENCE_S)["choices"] == server.ask(message, **fields)["choices"]
