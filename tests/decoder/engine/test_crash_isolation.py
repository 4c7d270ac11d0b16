"""The decoder's side of the handshake in notices.proto, through a real decoder process."""

from dataclasses import dataclass

import pytest

from tandem_core.v1.notices_pb2 import AcknowledgeRequest
from tandem_core.v1.notices_pb2_grpc import NoticesStub
from tests.support.messages import image, scene, user
from tests.support.patience import LONGEST_TEST_S, PATIENCE_S
from tests.support.tiers.cluster import Tiers
from tests.support.tiers.inner_calls import generate_request, generated


@dataclass(frozen=True)
class AcknowledgeTimeout:
    """Runs in the forked decoder."""

    seconds: float

    def __call__(self):
        from tandem_core.rpc import notices

        notices._ACKNOWLEDGE_TIMEOUT_S = self.seconds


@pytest.fixture(scope="module")
def waits_for_ever(tiny, encoder, tmp_path_factory):
    with Tiers(tmp_path_factory.mktemp("logs")) as tiers:
        yield tiers.server(tiny, encoder, prepare=AcknowledgeTimeout(LONGEST_TEST_S))


def acknowledge(decoder, notice):
    request = AcknowledgeRequest(notice_id=notice.notice_id)
    NoticesStub(decoder.channel).Acknowledge(request, timeout=PATIENCE_S)


def token_ids(responses):
    return [token.token_id for response in responses for token in response.tokens]


def test_an_isolated_request_starts_only_after_the_acknowledgement(waits_for_ever):
    server = waits_for_ever
    with generate_request(server, user(image(scene())), max_tokens=8) as request:
        expected = generated(server, request)
        before = server.decoder_state().generated_tokens
        request.trial_tokens = 3
        call = server.decoder.Generate(request, timeout=PATIENCE_S)
        notice = next(call)
        assert notice.is_alone and notice.notice_id and not notice.tokens
        # Each of these calls gives the decoder another chance to start too early.
        for _ in range(50):
            state = server.decoder_state()
            assert (state.generated_tokens, state.used_blocks) == (before, 0)
        acknowledge(server.tiers[2], notice)
        responses = list(call)
    assert token_ids(responses) == expected
    assert not responses[-1].is_alone and not any(each.notice_id for each in responses)


def test_others_go_on_if_the_caller_cancels_before_it_acknowledges(waits_for_ever):
    server = waits_for_ever
    with generate_request(server, user("Hi"), max_tokens=8) as request:
        request.trial_tokens = 3
        isolated = server.decoder.Generate(request)
        assert next(isolated).is_alone
        request.trial_tokens = 0
        other = server.decoder.Generate(request, timeout=PATIENCE_S)
        isolated.cancel()
        assert len(token_ids(other)) == 8


def test_an_older_gateway_that_never_acknowledges_gets_its_answer(tiny, encoder, tmp_path):
    with Tiers(tmp_path) as tiers:
        server = tiers.server(tiny, encoder, prepare=AcknowledgeTimeout(0.05))
        with generate_request(server, user("Hi"), max_tokens=8) as request:
            expected = generated(server, request)
            request.trial_tokens = 3
            assert token_ids(server.decoder.Generate(request, timeout=PATIENCE_S)) == expected
