"""What the encoder exports."""

from tandem_core.metrics import Metrics
from tandem_core.vitals import Vitals
from tandem_encoder.pipeline import Pipeline

ALL = Metrics("encoder")


def watch(vitals: Vitals, pipeline: Pipeline) -> None:
    ALL.gauge(
        "queued_tiles", "Tiles and frames that decoders wait for.", lambda: pipeline.queued_units
    )
    vitals.metrics = ALL.text
