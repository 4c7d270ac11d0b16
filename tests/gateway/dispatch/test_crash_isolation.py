"""Which crashes are blamed on a request. e2e/pools/test_failover.py has real crashes."""

import asyncio
from types import SimpleNamespace

import pytest

from tandem_core.errors import CrashedReplica, EmbeddingGone, PeerLost, PeerOutOfReach
from tandem_core.v1.decoder_pb2 import GenerateResponse
from tandem_gateway.dispatch import crash_isolation
from tandem_gateway.dispatch.crash_isolation import CrashIsolation

DECODER = SimpleNamespace(channel="its channel")
CRASH = PeerLost("The connection broke.")


def test_a_crash_right_after_the_acknowledgement_is_blamed_on_the_request(monkeypatch):
    isolation, acknowledged = CrashIsolation(), []

    async def acknowledge(channel, notice_id):
        acknowledged.append((channel, notice_id))
        with pytest.raises(CrashedReplica, match="running alone"):
            isolation.note_failure(CRASH)

    monkeypatch.setattr(crash_isolation, "acknowledge", acknowledge)
    asyncio.run(isolation.note_response(DECODER, GenerateResponse(is_alone=True, notice_id="7")))
    assert acknowledged == [("its channel", "7")]


def test_a_request_runs_alone_for_longer_after_each_crash_until_it_runs_with_others():
    isolation, counts = CrashIsolation(), []
    for _ in range(5):
        isolation.note_failure(CRASH)
        counts.append(isolation.tokens_to_run_alone)
    assert 0 < counts[0] == counts[1] < counts[2] < counts[3] == counts[4]

    asyncio.run(isolation.note_response(DECODER, GenerateResponse(tokens=[{"token_id": 1}])))
    assert isolation.tokens_to_run_alone == 0


def test_running_alone_on_a_decoder_that_froze_does_not_count_on_the_next():
    isolation = CrashIsolation()
    asyncio.run(isolation.note_response(DECODER, GenerateResponse(is_alone=True)))
    isolation.note_failure(PeerOutOfReach("It froze."))
    assert isolation.note_failure(CRASH) is CRASH


def test_only_the_second_crash_of_an_encoder_fails_the_request():
    isolation, crash = CrashIsolation(), CrashedReplica.of("encoder")
    assert isinstance(isolation.note_failure(crash), EmbeddingGone)
    assert isolation.is_suspect_in_encoder
    with pytest.raises(CrashedReplica):
        isolation.note_failure(crash)
