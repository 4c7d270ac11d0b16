"""Tracks whether a thinking model is reasoning or answering, by token ids and never by text.

The gateway uses this to separate the reasoning from the answer. The decoder uses it to apply a
JSON schema to the answer only.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Self

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.model.families import ReasoningMarkers
from tandem_core.text.template import template_source
from tandem_core.text.tokenizer import Tokenizer


class Phase(Enum):
    UNDECIDED = auto()  # The output is only white space so far. The model may think or answer.
    THINKING = auto()
    THINKING_DONE = auto()  # The reasoning has ended, and only white space has followed it.
    ANSWERING = auto()


class Reasoning:
    """The ids of a thinking model's markers, and the phase that each token leads to."""

    def __init__(self, tokenizer: Tokenizer, markers: ReasoningMarkers) -> None:
        ids = tokenizer.markers
        self._tokenizer = tokenizer
        self.start_id = ids[markers.start]
        self.end_id = ids[markers.end]
        self.answer_start_id = ids.get(markers.answer_start)
        # These tokens surround the reasoning and the answer, and are part of neither text.
        delimiters = (markers.start, markers.end, markers.answer_start, markers.answer_end)
        self.delimiter_ids = {ids[marker] for marker in delimiters if marker in ids}
        self.highlight_ids = {ids[marker] for marker in markers.highlights if marker in ids}

    @classmethod
    def of(cls, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Self | None:
        """Returns None for a model that does not think."""
        markers = checkpoint.text_family.reasoning
        if markers.start not in tokenizer.markers or markers.end not in tokenizer.markers:
            return None
        # A model that does not think may share its tokenizer with one that does.
        has_answer_marker = markers.answer_start in tokenizer.markers
        if has_answer_marker or markers.template_hint in template_source(checkpoint):
            return cls(tokenizer, markers)
        return None

    def phase_after_prompt(self, prompt: Sequence[int]) -> Phase:
        """A chat template may open the reasoning, or close it to turn thinking off."""
        last = next((token for token in reversed(prompt) if not self.is_blank(token)), None)
        if last == self.start_id:
            return Phase.THINKING
        if last == self.end_id:
            return Phase.THINKING_DONE
        return Phase.UNDECIDED

    def phase_after(self, phase: Phase, token_id: int) -> Phase:
        if token_id == self.start_id:
            return Phase.THINKING
        if token_id in (self.end_id, self.answer_start_id) and phase is not Phase.ANSWERING:
            return Phase.THINKING_DONE
        if phase is Phase.THINKING or self.is_blank(token_id):
            return phase
        return Phase.ANSWERING

    def is_blank(self, token_id: int) -> bool:
        return self._tokenizer.piece(token_id).isspace()
