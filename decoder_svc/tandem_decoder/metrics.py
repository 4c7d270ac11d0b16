"""What the decoder exports."""

from tandem_core.metrics import Metrics
from tandem_core.vitals import Vitals
from tandem_decoder.engine import Engine

ALL = Metrics("decoder")


def watch(vitals: Vitals, engine: Engine) -> None:
    scheduler = engine.scheduler
    ALL.gauge(
        "queued_tokens",
        "Prompt tokens that wait for this decoder, and not for an encoder.",
        lambda: scheduler.queued_tokens,
    )
    vitals.metrics = ALL.text
