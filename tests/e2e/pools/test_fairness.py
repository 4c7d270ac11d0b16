"""While one API key fills every slot, queue and memory, another key is served."""

import copy
import os
import signal

import httpx
import psutil
import pytest

from tandem_gateway.auth import ApiKeys
from tests.support.messages import clip, image, scene, user, video
from tests.support.models.tiny_model import WIDTH
from tests.support.tiers.cluster import PATIENCE_S, PLAIN_HTTP, eventually
from tests.support.tiers.cues import holding
from tests.support.tiers.fleet import Fleet

KEYS = ALICE, BOB = "alice-5d1e07", "bob-2b94c3"
SLOTS, QUEUE, QUEUED_TILES = 4, 6, 6 * 13
TILE_BYTES, TILES = 16 * WIDTH * 2, 60  # A photo has 13 tiles, so the memory holds four.
LONG = {"max_tokens": 150, "logprobs": True, "temperature": 1, "seed": 7}


@pytest.fixture(scope="module")
def _fleet(tiers, tiny, tmp_path_factory):
    decoder = {"max_num_seqs": SLOTS, "max_queued_requests": QUEUE}
    decoder["embedding_budget_gb"] = TILES * TILE_BYTES / 1e9
    folder, gateway = tmp_path_factory.mktemp("faults"), {"api_key": ",".join(KEYS)}
    encoder = {"max_queued_tiles": QUEUED_TILES}
    fleet = Fleet(tiers, tiny, folder, 1, decoder=decoder, encoder=encoder, gateway=gateway)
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
        wait_for_queues(fleet.decoders[0], f" {QUEUE} before their first token", " 4 waiting")
        assert fleet.encoders[0].state().queued_units == QUEUED_TILES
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


def test_the_tower_serves_keys_in_turn(fleet, salt, meanwhile):
    alice, bob, [encoder] = with_key(fleet, ALICE), with_key(fleet, BOB), fleet.encoders
    # Each of these is smaller than the second key's request, and so would go before it.
    small = [user(video(clip(710 + number), num_frames=5)) for number in range(4)]
    fleet.faults.arm("fetch")
    flood = []
    for message in small:
        flood.append(meanwhile(alice.ask, message, cache_salt=salt, max_tokens=1))
        wait_for_queues(encoder, f" {len(flood)} fetches waiting")
    larger = user(video(clip(720), num_frames=6))
    asked = meanwhile(bob.ask, larger, cache_salt=salt, max_tokens=1)
    wait_for_queues(encoder, " 5 fetches waiting")
    fleet.faults.release()
    fleet.faults.slow_each_layer(0.01)  # Otherwise the media worker would decide the order.
    assert all(each.result(PATIENCE_S) for each in (asked, *flood))
    order = fleet.faults.tower_order(private_salt(ALICE, salt), private_salt(BOB, salt))
    assert len(order) == 26 and order[-1] == private_salt(ALICE, salt)


def test_a_good_file_is_answered_though_its_media_worker_is_frozen(fleet, server):
    message = user(image(scene(730), detail="low"))
    for worker in psutil.Process(fleet.encoders[0].process.pid).children():
        os.kill(worker.pid, signal.SIGSTOP)
    assert with_key(fleet, BOB).ask(message).tokens == server.ask(message).tokens
