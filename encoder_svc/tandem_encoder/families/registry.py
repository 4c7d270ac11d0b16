"""The families that the encoder knows, by their config's model_type."""

from tandem_core.checkpoint import Checkpoint
from tandem_encoder.families.base import Family
from tandem_encoder.families.smolvlm.layout import SmolVLM


def family_of(checkpoint: Checkpoint) -> Family:
    return checkpoint.as_family({"smolvlm": SmolVLM})
