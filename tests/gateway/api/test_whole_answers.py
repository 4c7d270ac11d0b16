"""An answer that is not streamed counts towards the gateway's memory, and has a limit."""

import pytest

from tests.support.messages import user
from tests.support.metrics import value_of
from tests.support.tiers.cluster import eventually, over_http
from tests.support.tiers.cues import holding

LARGE = {"n": 32, "logprobs": True, "top_logprobs": 20}


def lower_the_limit():
    from tandem_gateway.inputs import limits

    limits.MAX_ANSWER_BYTES = 600_000


@pytest.fixture(scope="module")
def limited(tiers, _server):
    return tiers.gateway(_server, prepare=lower_the_limit)


def in_flight(server):
    return value_of(server.tiers[0], "tandem_gateway_in_flight_bytes")


def test_an_answer_counts_as_it_grows_and_until_its_client_leaves(limited):
    with holding() as salt, over_http(limited, user("Hi"), cache_salt=salt, **LARGE):
        eventually(lambda: in_flight(limited) > (LARGE["n"] + 1) * 256 * 1024)
    eventually(lambda: in_flight(limited) == 0)


def test_an_answer_past_the_limit_is_refused_unless_it_is_streamed(limited):
    assert "Set stream to true" in limited.refusal(user("Hi"), max_tokens=32, **LARGE)["message"]
    eventually(lambda: in_flight(limited) == 0)
    with limited.stream(user("Hi"), max_tokens=32, **LARGE) as chunks:
        assert sum(len(each["choices"][0]["token_ids"]) for each in chunks) == 32 * 32
