"""When the engine's tokens go to the event loop."""

import pytest

from tandem_decoder.engine.outbox import Outbox


@pytest.mark.parametrize(
    ("max_steps", "step_s", "together"), [(4, 0.001, 4), (1, 0.001, 1), (4, 0.02, 2), (4, 0.03, 1)]
)
def test_tokens_go_together_only_while_steps_are_quick(max_steps, step_s, together):
    outbox, sent = Outbox(max_steps), []
    for token in range(12):
        outbox.put(token, can_wait=True)
        outbox.record_step(step_s)
        if outbox.is_due:
            sent.append(outbox.take())
    assert sent == [list(range(first, first + together)) for first in range(0, 12, together)]


def test_what_cannot_wait_takes_earlier_tokens_with_it():
    outbox = Outbox(4)
    outbox.put("token", can_wait=True)
    assert not outbox.is_due
    outbox.put("error")
    assert outbox.is_due and outbox.take() == ["token", "error"]
    assert not outbox and not outbox.is_due
