"""When a call waits after a refusal, and when it raises."""

import pytest

from tandem.client.target import Target
from tandem_core.errors import Overloaded, RateLimited
from tandem_core.v1.gateway_pb2 import ChatResponse


def route(timeout=None, max_wait=None):
    return Target("127.0.0.1:1", None, None, None, None).route(timeout, max_wait)


def test_a_full_gateway_is_waited_for_only_once_the_answer_has_begun():
    full = Overloaded("full", retry_after_s=5)
    with pytest.raises(Overloaded):
        route().prepare_retry(full)
    begun = route()
    begun.note_response(ChatResponse(delta={"token_ids": [1]}))
    assert 5 <= begun.prepare_retry(full) <= 6


def test_the_waits_of_a_call_stay_within_max_wait_and_its_timeout():
    limited, patient = RateLimited("limit", retry_after_s=50), route(max_wait=120)
    assert all(patient.prepare_retry(limited) >= 50 for _ in range(2))
    for each in (patient, route(timeout=40)):
        with pytest.raises(RateLimited):
            each.prepare_retry(limited)
