"""Draws for the samplers' tests."""

from tandem_core.v1.decoder_pb2 import PromptSegment
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.sampling.draws import Draw
from tandem_decoder.scheduling.prompt import Prompt
from tandem_decoder.scheduling.sequence import Sequence


def draw_of(prompt=(2,), answer=(), choice=0, allowed=None, **sampling):
    sequence = Sequence(Prompt.of([PromptSegment(tokens={"token_ids": prompt})]), b"", (), answer)
    return Draw(Sampling(**sampling), choice, sequence, allowed)
