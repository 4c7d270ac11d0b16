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
from tests.support.tiers.cluster import PATIENCE_S, eventually, over_http
from tests.support.tiers.cues import holding, uses
from tests.support.tiers.fleet import addresses_of, kill
from tests.support.tiers.ports import free_ports


def test_any_gateway_sends_media_to_the_encoder_that_has_it(pair, salt):
    before = pair.total("encoded_units")
    for number in range(16):
        picture = image(scene(200 + number), detail="low")
        # The words differ before the picture, so the prefix cache cannot skip the tower.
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

        # A request with no cached prefix goes to the least loaded decoder.
        with pair.servers[0].stream(user(salt), max_tokens=3000, cache_salt=held):
            assert pair.total("open_requests") == [1, 1]


class FakeReplica(SimpleNamespace):
    __hash__ = object.__hash__


def replicas_with(*loads):
    return [FakeReplica(address=f"10.0.0.{n}:1", load=load) for n, load in enumerate(loads)]


def test_a_replica_that_leaves_moves_only_its_own_media_and_a_busy_one_is_passed_over():
    pool, keys = replicas_with(0, 0, 0, 0), [str(number).encode() for number in range(400)]
    chosen = {key: routing.encoder_for(key, pool) for key in keys}
    assert min(Counter(chosen.values()).values()) > 70
    for key, encoder in chosen.items():
        assert encoder is pool[0] or routing.encoder_for(key, pool[1:]) is encoder
    chosen[b"0"].load = 2
    assert routing.encoder_for(b"0", pool) is chosen[b"0"]
    chosen[b"0"].load = 3
    assert routing.encoder_for(b"0", pool) is not chosen[b"0"]


@pytest.mark.parametrize(
    ("loads", "cached", "chosen"),
    [
        ((5, 0, 1, 0), (900, 0, 0), 0),
        ((9, 1, 2, 0), (900, 0, 0), 1),
        ((5, 1, 2, 0), (48, 0, 0), 1),
        ((5, 2, 0, 0), (900, 880, 0), 1),
        ((20, 20, 20, 0), (900, 0, 0), 3),
    ],
    ids=["its prefix", "too busy", "a short prefix", "two have it", "all preferred busy"],
)
def test_a_prefix_is_worth_some_load_but_not_any(loads, cached, chosen):
    pool = replicas_with(*loads)
    assert routing.decoder_for(pool, dict(zip(pool, cached, strict=False)), 1000) is pool[chosen]


def test_replicas_join_and_leave_through_dns(tiers, tiny, pair):
    [port], hosts = free_ports(1), ["127.0.0.2", "127.0.0.3"]
    wiring = {"encoder": addresses_of(pair.encoders), "prepare": pair.faults}
    old, new = (tiers.start("decoder", tiny, host=host, port=port, **wiring) for host in hosts)
    pair.faults.name(hosts[0])
    gateway = tiers.gateway(pair.servers[0], decoder=f"pool.test:{port}", **wiring)

    new.wait_until_listening()
    with holding() as held, gateway.stream(user("Hi"), max_tokens=3000, cache_salt=held):
        pair.faults.name(hosts[1])
        eventually(lambda: uses(gateway.tiers[0], new))
        eventually(lambda: gateway.ask(user("Hi")) and new.state().generated_tokens)
        assert gateway.http.get("/ready").json()["decoders"] == 1
        assert old.state().open_requests == 1, "an answer stays on a replica that has left"

    pair.faults.name()
    eventually(lambda: "Cannot look up pool.test" in gateway.tiers[0].log.read_text())
    assert len(gateway.ask(user(image(scene()))).tokens) == 24
    for tier in (old, new, gateway.tiers[0]):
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
            fetcher = EmbeddingFetcher(pool, "", buffers=None)
            assert (await fetcher._find(instance_id)).address == encoder.address

    asyncio.run(scenario())


def test_a_name_server_that_hangs_takes_one_thread_and_none_of_the_requests(monkeypatch):
    answered, asked = threading.Event(), []

    def hang(*_, **__):
        asked.append(threading.current_thread().name)
        answered.wait()
        return []

    monkeypatch.setattr("tandem_core.rpc.discovery._LOOKUP_TIMEOUT_S", 0.01)
    monkeypatch.setattr("socket.getaddrinfo", hang)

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
    others = [tiers.start("encoder", other, media_workers=1)]
    others.append(tiers.start("decoder", other, encoder=others[0].address))
    for tier in others:
        tier.wait_until_listening()
    gateway = tiers.gateway(
        pair.servers[0],
        prepare=pair.faults,
        encoder=addresses_of([others[0], *pair.encoders]),
        decoder=addresses_of([others[1], *pair.decoders]),
    )
    messages = [user(image(scene(230 + number), detail="low")) for number in range(8)]
    assert [gateway.ask(m).tokens for m in messages] == [server.ask(m).tokens for m in messages]

    for decoder in pair.decoders:
        kill(decoder)
    eventually(lambda: not gateway.http.get("/ready").is_success)
    assert "has another model" in gateway.http.get("/ready").json()["error"]["message"]
    assert not others[0].state().encoded_units and not others[1].state().generated_tokens
    for tier in (*others, gateway.tiers[0]):
        tier.stop()


def test_a_decoder_that_reaches_no_encoder_is_left_for_one_that_does(tiers, tiny, encoder):
    """That decoder fails at once, so it always has the lowest load."""
    cut_off = tiers.start("decoder", tiny, encoder=f"127.0.0.1:{free_ports(1)[0]}")
    busy = tiers.start("decoder", tiny, encoder=encoder.address)
    server = tiers.before(tiny, encoder, [cut_off, busy])
    direct, question = tiers.before(tiny, encoder, [busy]), user(image(scene(1)), "What is it?")
    with holding() as held, over_http(direct, user("Go on."), cache_salt=held, max_tokens=500):
        eventually(lambda: busy.state().open_requests)
        reply = server.ask(question)
    assert "goes on after: Its embeddings are gone" in server.tiers[0].log.read_text()
    assert reply.tokens == direct.ask(question).tokens
