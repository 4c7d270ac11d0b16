"""Where a thinking model's reasoning ends and its answer begins, told by tokens and never by text.

The gateway goes by this to split an answer, and the decoder to start holding it to a schema.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Self

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.model.template import template_source
from tandem_core.model.tokenizer import Tokenizer

_FRAMES = ("<think>", "</think>", "<answer>", "</answer>")
_HIGHLIGHTS = ("<|begin_of_box|>", "<|end_of_box|>")


class Phase(Enum):
    UNDECIDED = auto()  # Nothing but white space so far. The model may think or answer.
    THINKING = auto()
    THOUGHT = auto()  # Done thinking, with nothing but white space since.
    ANSWERING = auto()


class Reasoning:
    """The markers of a model that thinks."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        markers = tokenizer.markers
        self._tokenizer = tokenizer
        self.opener = markers["<think>"]
        self.closer = markers["</think>"]
        self.answer_opener = markers.get("<answer>")
        # These frame the reasoning and the answer, and are part of neither text.
        self.frames = {markers[m] for m in _FRAMES if m in markers}
        # These point out the result within an answer.
        self.highlights = {markers[m] for m in _HIGHLIGHTS if m in markers}

    @classmethod
    def of(cls, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Self | None:
        """None for a model that does not think.

        Having the markers is not enough, since such a model may share a thinking one's tokenizer.
        Its template must know of them too, or its answers must have markers of their own.
        """
        if not {"<think>", "</think>"} <= tokenizer.markers.keys():
            return None
        thinks = "<answer>" in tokenizer.markers or "think>" in template_source(checkpoint)
        return cls(tokenizer) if thinks else None

    def phase_after_prompt(self, prompt: Sequence[int]) -> Phase:
        """A template may open the reasoning, or close it to turn thinking off."""
        last = next((at for at in reversed(prompt) if not self.is_blank(at)), -1)
        return {self.opener: Phase.THINKING, self.closer: Phase.THOUGHT}.get(last, Phase.UNDECIDED)

    def phase_after(self, phase: Phase, token_id: int) -> Phase:
        if token_id == self.opener:
            return Phase.THINKING
        if token_id in (self.closer, self.answer_opener) and phase is not Phase.ANSWERING:
            return Phase.THOUGHT
        return phase if phase is Phase.THINKING or self.is_blank(token_id) else Phase.ANSWERING

    def is_blank(self, token_id: int) -> bool:
        return self._tokenizer.piece(token_id).isspace()
