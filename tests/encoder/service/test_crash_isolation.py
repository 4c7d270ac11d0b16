"""The encoder's side of the handshake in notices.proto. The test acts as the decoder."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from tandem_core import contract
from tandem_core.rpc import notices
from tandem_core.v1.encoder_pb2 import FetchRequest, Heartbeat
from tandem_core.v1.encoder_pb2_grpc import EncoderStub
from tandem_core.v1.notices_pb2 import AcknowledgeRequest
from tandem_core.v1.notices_pb2_grpc import NoticesStub
from tests.support.messages import image, scene, user
from tests.support.patience import PATIENCE_S
from tests.support.tiers.faults import Faults
from tests.support.tiers.inner_calls import completion, lease


def prepare_encoder(faults, acknowledge_timeout_s):
    """Runs in the forked encoder."""
    faults()
    notices._ACKNOWLEDGE_TIMEOUT_S = acknowledge_timeout_s


@pytest.fixture
def start_encoder(tiers, tiny, tmp_path):
    def start(acknowledge_timeout_s):
        prepare = partial(prepare_encoder, Faults(tmp_path), acknowledge_timeout_s)
        encoder = tiers.start("encoder", tiny, prepare=prepare, media_workers=1)
        encoder.wait_until_listening()
        return encoder

    return start


@contextmanager
def fetching(encoder, seed, is_suspect, detail="low"):
    """Yields the responses for a new image, and the size of its embeddings in bytes."""
    stub = EncoderStub(encoder.channel)
    [part] = completion(user(image(scene(seed), detail=detail))).messages[0].parts
    with lease(SimpleNamespace(encoder=stub), [part.media]) as (plan, _):
        spans = contract.spans_of(plan.layouts[0])
        handles = [span.handle for span in spans]
        request = FetchRequest(request_id="test", handles=handles, is_suspect=is_suspect)
        size = sum(contract.bytes_of(span.shape) for span in spans)
        yield stub.Fetch(request, timeout=PATIENCE_S), size


def next_announcement(responses):
    return next(each.heartbeat for each in responses if each.heartbeat.HasField("is_in_tower"))


def acknowledge(encoder, notice):
    request = AcknowledgeRequest(notice_id=notice.notice_id)
    NoticesStub(encoder.channel).Acknowledge(request, timeout=PATIENCE_S)


def bytes_in(responses):
    return sum(len(response.data) for response in responses)


def test_only_a_suspect_waits_for_the_acknowledgement_before_the_tower_runs(
    start_encoder, tmp_path
):
    # Longer than the deadline of the Fetch, so only an acknowledgement can end the wait.
    encoder = start_encoder(acknowledge_timeout_s=2 * PATIENCE_S)
    tower_log = tmp_path / "tower log"  # Faults writes it as a tower call starts.

    with fetching(encoder, seed=1, is_suspect=True) as (responses, size):
        notice = next_announcement(responses)
        assert notice.is_in_tower and notice.notice_id
        # The next message is the periodic heartbeat of an encoder that is still waiting.
        waiting = next(responses)
        assert waiting.HasField("heartbeat") and waiting.heartbeat == Heartbeat()
        assert not tower_log.exists()

        acknowledge(encoder, notice)
        notice = next_announcement(responses)
        assert not notice.is_in_tower and notice.notice_id
        assert tower_log.exists()
        # The suspect keeps the tower until the caller knows that it has left.
        assert next(responses) == waiting
        acknowledge(encoder, notice)
        assert bytes_in(responses) == size

    with fetching(encoder, seed=2, is_suspect=False) as (responses, size):
        assert next_announcement(responses) == Heartbeat(is_in_tower=True)
        assert bytes_in(responses) == size


def test_a_caller_that_never_acknowledges_is_awaited_once_and_gets_its_rows(start_encoder):
    encoder = start_encoder(acknowledge_timeout_s=0.05)
    with fetching(encoder, seed=1, is_suspect=True, detail="high") as (stream, size):
        responses = list(stream)
    first, *later = [each.heartbeat for each in responses if each.heartbeat.is_in_tower]
    assert first.notice_id
    assert later and not any(heartbeat.notice_id for heartbeat in later)
    assert bytes_in(responses) == size
