"""Summarizes groups of notes, and then groups of those summaries, until one is left.

The model never sees a time, because small models invent them. A summary has the times of its group.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from tandem.batch.errors import BatchError
from tandem.client.inputs import Options
from tandem.client.results import Answer
from tandem.client.synchronous import Client
from tandem.client.thinking import why_only_thinking
from tandem.summarize.quotes import WordWeights, is_copied, quote, similarity
from tandem.summarize.recording import Note, times
from tandem_core.errors import ContextLengthExceeded, TandemError

MAX_SECTIONS = 48
_MIN_GROUP, _MAX_GROUP = 6, 64  # The most notes in a group, for a short and for a long recording.
_SHORT_CHARACTERS = 500  # A lone note up to this length is its own summary.
_MAX_QUOTED_CHARACTERS = 1500
_CHARACTERS_IN_TOKEN = 32  # Text that has more than this for each token is not worth counting.
_CONCURRENCY = 8


class Levels:
    """Summarizes one recording."""

    def __init__(self, client: Client, context: int, focus: str | None, options: Options) -> None:
        self.counts: Counter[str] = Counter()  # Of notes: `divided`, `cut` and `quoted`.
        self._client, self._focus, self._options = client, focus, options
        self._room = context - (options.get("max_tokens") or 0)

    def summarize(self, notes: Sequence[Note]) -> tuple[Note, list[Note]]:
        """Returns the summary and its sections."""
        if not self._fits([replace(notes[0], text="." * 8)]):
            raise self._no_room()
        self._words, size = WordWeights(notes), self._group_size(notes)
        groups = [group for run in _runs(notes) for group in self._groups(run, size)]
        sections = self._summaries(groups, keeps_short=not self._focus)
        while len(sections) > MAX_SECTIONS:
            sections = self._fewer(sections, self._group_size(sections))
        top = sections
        while len(top) > 1:
            top = self._fewer(top, len(top))
        return top[0], sections

    def _fewer(self, notes: list[Note], size: int) -> list[Note]:
        groups = list(self._groups(notes, size))
        if len(groups) >= len(notes):  # No two fit together, so each must become shorter first.
            shorter = self._summaries(groups, keeps_short=False, may_quote=False)
            groups = list(self._groups(shorter, size))
            if len(groups) >= len(notes):
                raise self._no_room()
        return self._summaries(groups, keeps_short=True)

    @staticmethod
    def _group_size(notes: Sequence[Note]) -> int:
        return min(max(math.ceil(2 * len(notes) / MAX_SECTIONS), _MIN_GROUP), _MAX_GROUP)

    def _groups(self, notes: Sequence[Note], size: int) -> Iterator[Sequence[Note]]:
        """Divides the notes where neighbours are least alike, until each group fits."""
        if len(notes) <= size and self._fits(notes):
            yield notes
        elif len(notes) > 1:
            margin = max(len(notes) // 3, 1)
            vectors = [self._words.vector(note.text) for note in notes]
            cut = min(
                range(margin, len(notes) - margin + 1),
                key=lambda at: (similarity(*vectors[at - 1 : at + 1]), abs(2 * at - len(notes))),
            )
            yield from self._groups(notes[:cut], size)
            yield from self._groups(notes[cut:], size)
        else:
            self.counts["divided"] += 1
            parts = self._summaries([[part] for part in self._parts(notes[0])], keeps_short=False)
            while len(parts) > 1:
                parts = self._fewer(parts, len(parts))
            yield parts

    def _parts(self, note: Note) -> Iterator[Note]:
        middle = len(note.text) // 2
        if not middle:
            raise self._no_room()
        cut = note.text.rfind(" ", middle // 2, middle) + 1 or middle
        for text in (note.text[:cut].strip(), note.text[cut:].strip()):
            part = replace(note, text=text)
            yield from [part] if self._fits([part]) else self._parts(part)

    def _fits(self, notes: Sequence[Note]) -> bool:
        prompt = self._prompt(notes)
        if len(prompt) > _CHARACTERS_IN_TOKEN * self._room:
            return False
        try:
            return self._client.tokenize(prompt, **self._options).count <= self._room
        except ContextLengthExceeded:
            return False

    def _prompt(self, notes: Sequence[Note]) -> str:
        captions = "\n".join(note.text for note in notes)
        focus = f" Focus on this: {self._focus}" if self._focus else ""
        task = "What happens in the video? Summarize it briefly."
        return f"Descriptions of a video, in order:\n{captions}\n\n{task}{focus}"

    def _summaries(
        self, groups: Sequence[Sequence[Note]], *, keeps_short: bool, may_quote: bool = True
    ) -> list[Note]:
        def is_kept(group: Sequence[Note]) -> bool:
            return keeps_short and len(group) == 1 and len(group[0].text) <= _SHORT_CHARACTERS

        asked = [group for group in groups if not is_kept(group)]
        prompts = map(self._prompt, asked)
        answers = self._client.map(
            prompts, concurrency=_CONCURRENCY, progress=False, **self._options
        )
        written = iter([self._note(*pair, may_quote) for pair in zip(asked, answers, strict=True)])
        return [group[0] if is_kept(group) else next(written) for group in groups]

    def _note(self, group: Sequence[Note], answer: Answer | TandemError, may_quote: bool) -> Note:
        if isinstance(answer, TandemError):
            raise answer
        if reason := why_only_thinking(answer):
            raise BatchError(reason)
        text, is_quoted = " ".join(answer.text.split()), False
        if not text or (may_quote and is_copied(text, group)):
            quoted = quote(group, self._focus, self._words)
            if not text or len(quoted) <= _MAX_QUOTED_CHARACTERS:
                text, is_quoted = quoted, True
        self.counts.update(quoted=is_quoted, cut=not is_quoted and answer.finish_reason == "length")
        alerts = frozenset(name for note in group for name in note.alerts)
        return Note(**times(group[0], group[-1]), text=text, alerts=alerts, is_quoted=is_quoted)

    def _no_room(self) -> BatchError:
        return BatchError(
            f"The context has {self._room} tokens left for captions and --prompt, which is too "
            "few. Shorten --prompt, lower --max-tokens, or raise the server's --max-model-len."
        )


def _runs(notes: Sequence[Note]) -> Iterator[Sequence[Note]]:
    """A section ends at a gap, and where an alert begins or ends."""
    pairs = enumerate(pairwise(notes), 1)
    cuts = [at for at, (a, b) in pairs if a.alerts != b.alerts or not a.touches(b)]
    return (notes[start:end] for start, end in pairwise([0, *cuts, len(notes)]))
