"""The decoder buffers a few tokens. Pausing a step shows how many."""

import pytest

from tandem_core.contract import MAX_BUFFERED_TOKENS
from tests.support.messages import user
from tests.support.tiers import faults
from tests.support.tiers.cluster import Tiers, streamed_tokens

MADE_BEFORE_THE_HOLD = 30


@pytest.mark.parametrize("interval", [1, MAX_BUFFERED_TOKENS])
def test_all_but_the_last_few_tokens_arrive_without_a_further_step(
    tiny, encoder, tmp_path, interval
):
    (cues := tmp_path / "cues").mkdir()
    held = faults.Faults(cues)
    with Tiers(tmp_path) as tiers:
        server = tiers.server(tiny, encoder, prepare=held, stream_interval=interval)
        held.arm("decode")
        with server.stream(user("Hi"), max_tokens=41) as chunks:
            tokens = []
            while len(tokens) < MADE_BEFORE_THE_HOLD - (interval - 1):
                tokens += streamed_tokens([next(chunks)])
            held.wait_until_reached()
            held.release()
            tokens += streamed_tokens(chunks)
        assert tokens == server.ask(user("Hi"), max_tokens=41).tokens
