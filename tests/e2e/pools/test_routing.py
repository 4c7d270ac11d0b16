"""Which replica gets what, and replicas that join and leave."""

import asyncio
import signal
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from tandem_core.rpc.discovery import Discovery
from tandem_core.rpc.pool import Pool
from tandem_decoder.service.embedding_fetcher import EmbeddingFetcher
from tandem_gateway.dispatch import routing
from tests.support.messages import assistant, image, scene, user
from tests.support.models import tiny_model
from tests.support.tiers.cluster import PATIENCE_S, eventually
from tests.support.tiers.cues import holding, uses
from tests.support.tiers.fleet import addresses_of, kill
from tests.support.tiers.ports import free_ports


def test_any_gateway_sends_media_to_the_encoder_that_has_it(pair, salt):
    before = pair.total("encoded_units")
    for number in range(16):
        picture = image(scene(200 + number), detail="low")
        # The words differ before the picture, so the prefix cache cannot spare the tower.
        for words, server in zip(("A", "B"), pair.servers, strict=True):
            server.ask(user(words, picture), cache_salt=salt, max_tokens=1)
    runs = [now - then for now, then in zip(pair.total("encoded_units"), before, strict=True)]
    assert sum(runs) == 16 and min(runs) > 0


def test_any_gateway_sends_a_follow_up_to_its_decoder_though_the_other_is_idle(pair, salt):
    first, before = user(image(scene(220)), "What is this?"), sum(pair.total("generated_tokens"))
    with holding() as held, pair.servers[0].stream(first, max_tokens=3000, cache_salt=held):
        eventually(lambda: sum(pair.total("generated_tokens")) > before)
        follow_up = pair.servers[1].ask(
            first, assistant("A cat."), user("Why?"), cache_salt=held, max_tokens=1
        )
        assert follow_up.cached_tokens > 208
        eventually(lambda: sum(pair.total("open_requests")) == 1)

        # And one with no prefix anywhere goes to the least loaded.
        with pair.servers[0].stream(user(salt), max_tokens=3000, cache_salt=held):
            assert pair.total("open_requests") == [1, 1]


class Stand(SimpleNamespace):
    __hash__ = object.__hash__


def members(*loads):
    return [Stand(address=f"10.0.0.{n}:1", load=load) for n, load in enumerate(loads)]


def test_a_replica_that_leaves_moves_only_its_own_media_and_a_busy_one_is_passed_over():
    pool, keys = members(0, 0, 0, 0), [str(number).encode() for number in range(400)]
    homes = {key: routing.encoder_for(key, pool) for key in keys}
    assert min(Counter(homes.values()).values()) > 70
    for key, home in homes.items():
        assert home is pool[0] or routing.encoder_for(key, pool[1:]) is home
    homes[b"0"].load = 2
    assert routing.encoder_for(b"0", pool) is homes[b"0"]
    homes[b"0"].load = 3
    assert routing.encoder_for(b"0", pool) is not homes[b"0"]


@pytest.mark.parametrize(
    ("loads", "cached", "chosen"),
    [
        ((5, 0, 1, 0), (900, 0, 0), 0),
        ((9, 1, 2, 0), (900, 0, 0), 1),
        ((5, 1, 2, 0), (48, 0, 0), 1),
        ((5, 2, 0, 0), (900, 880, 0), 1),
        ((20, 20, 20, 0), (900, 0, 0), 3),
    ],
    ids=["its prefix", "too busy", "a trifle", "two have it", "all homes busy"],
)
def test_a_prefix_is_worth_some_load_but_not_any(loads, cached, chosen):
    pool = members(*loads)
    assert routing.decoder_for(pool, dict(zip(pool, cached, strict=False)), 1000) is pool[chosen]


def test_replicas_join_and_leave_through_dns(tiers, tiny, pair):
    [port], hosts = free_ports(1), ["127.0.0.2", "127.0.0.3"]
    wiring = {"encoder": addresses_of(pair.encoders), "prepare": pair.faults}
    old, new = (tiers.start("decoder", tiny, host=host, port=port, **wiring) for host in hosts)
    pair.faults.name(hosts[0])
    front = tiers.gateway(pair.servers[0], decoder=f"pool.test:{port}", **wiring)

    new.wait_until_listening()
    with holding() as held, front.stream(user("Hi"), max_tokens=3000, cache_salt=held):
        pair.faults.name(hosts[1])
        eventually(lambda: uses(front.tiers[0], new))
        eventually(lambda: front.ask(user("Hi")) and new.state().generated_tokens)
        assert front.http.get("/ready").json()["decoders"] == 1
        assert old.state().open_requests == 1, "an answer stays on a replica that has left"

    pair.faults.name()
    eventually(lambda: "Cannot look up pool.test" in front.tiers[0].log.read_text())
    assert len(front.ask(user(image(scene()))).tokens) == 24
    for tier in (old, new, front.tiers[0]):
        tier.stop()


def test_an_encoder_that_was_frozen_and_unlisted_is_found_again(pair, monkeypatch):
    [encoder, _], listed = pair.encoders, []
    monkeypatch.setattr("tandem_core.rpc.pool.LOOK_UP_EVERY_S", 0.05)
    monkeypatch.setattr("tandem_decoder.service.embedding_fetcher.LOOK_UP_EVERY_S", PATIENCE_S)

    async def until(condition):
        await asyncio.to_thread(eventually, condition)

    async def scenario():
        async def addresses():
            return set(listed)

        pool = Pool("encoder", encoder.address, 0.3)
        monkeypatch.setattr(pool._discovery, "addresses", addresses)
        instance_id = encoder.state().replica.instance_id
        async with pool.running():
            listed.append(encoder.address)
            await until(pool.serving)
            encoder.process.send_signal(signal.SIGSTOP)
            try:
                listed.clear()
                await until(lambda: not pool.replicas)
            finally:
                encoder.process.send_signal(signal.SIGCONT)
            listed.append(encoder.address)
            assert (await EmbeddingFetcher(pool, "")._find(instance_id)).address == encoder.address

    asyncio.run(scenario())


def test_a_name_server_that_hangs_takes_one_thread_and_none_of_the_requests(monkeypatch):
    answered, asked = threading.Event(), []
    monkeypatch.setattr("tandem_core.rpc.discovery._LOOKUP_TIMEOUT_S", 0.01)
    monkeypatch.setattr(
        "socket.getaddrinfo",
        lambda *_, **__: asked.append(threading.current_thread().name) or answered.wait() * [],
    )

    async def scenario():
        discovery = Discovery("pool.test:1", "--decoder")
        assert [await discovery.addresses() for _ in range(10)] == [set()] * 10

    asyncio.run(scenario())
    answered.set()
    assert eventually(lambda: asked) == ["look-up"]


def test_replicas_of_another_model_are_not_used_even_while_the_right_ones_are_away(
    tiers, tiny, pair, server, tmp_path
):
    other = tiny_model.write(tmp_path, seed=1)
    strangers = [tiers.start("encoder", other, media_workers=1)]
    strangers.append(tiers.start("decoder", other, encoder=strangers[0].address))
    for stranger in strangers:
        stranger.wait_until_listening()
    front = tiers.gateway(
        pair.servers[0],
        prepare=pair.faults,
        encoder=addresses_of([strangers[0], *pair.encoders]),
        decoder=addresses_of([strangers[1], *pair.decoders]),
    )
    messages = [user(image(scene(230 + number), detail="low")) for number in range(8)]
    assert [front.ask(m).tokens for m in messages] == [server.ask(m).tokens for m in messages]

    for decoder in pair.decoders:
        kill(decoder)
    eventually(lambda: not front.http.get("/ready").is_success)
    assert "has another model" in front.http.get("/ready").json()["error"]["message"]
    assert not strangers[0].state().encoded_units and not strangers[1].state().generated_tokens
    for tier in (*strangers, front.tiers[0]):
        tier.stop()
