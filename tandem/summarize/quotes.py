"""Chooses sentences from the captions, for a model that cannot write a summary.

A small model copies the first captions that it is given, joins different people into one, and
leaves out the rest. Whole sentences that are chosen to cover all the captions do neither.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from tandem.summarize.recording import Note

_MAX_SENTENCES = 8
_FOCUS_WEIGHT = 4
_MAX_SHARE = 0.7  # Of the sentences to choose from.
_MIN_NEWS = 0.3  # The weight of a sentence's new words. One rare word, such as "falls", reaches it.
_RUN = 4  # Words in a row.
_MIN_OWN_SHARE = 0.6  # Of a summary's runs.
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])\s*")

Vector = dict[str, float]


class WordWeights:
    """TF-IDF over a whole recording, so that a rare event stands out at every level."""

    def __init__(self, notes: Sequence[Note]) -> None:
        self._notes = len(notes)
        self._counts = Counter(word for note in notes for word in set(_words(note.text)))

    def vector(self, text: str) -> Vector:
        """It has length 1."""
        words = (word for word in _words(text) if word in self._counts)
        vector = {word: math.log(1 + self._notes / self._counts[word]) for word in words}
        length = math.hypot(*vector.values())
        return {word: weight / length for word, weight in vector.items()}


def is_copied(summary: str, notes: Sequence[Note]) -> bool:
    """Whether the summary mostly repeats the notes, or itself."""
    runs, given = _runs(summary), {run for note in notes for run in _runs(note.text)}
    return len(set(runs) - given) < _MIN_OWN_SHARE * len(runs)


def quote(notes: Sequence[Note], focus: str | None, words: WordWeights) -> str:
    """Takes in turn the sentence that covers most of the others, and the most unusual one."""
    wanted = set(_words(focus or ""))
    candidates = list(dict.fromkeys(s for note in notes for s in _candidates(note, wanted)))
    vectors, focused = list(map(words.vector, candidates)), words.vector(focus or "")
    weights = [1 + _FOCUS_WEIGHT * similarity(vector, focused) for vector in vectors]
    unsaid: defaultdict[str, float] = defaultdict(float)  # Each word's weight in all sentences.
    for vector in vectors:
        for word, value in vector.items():
            unsaid[word] += value**2
    chosen: list[int] = []
    while len(chosen) < min(_MAX_SENTENCES, math.ceil(len(candidates) * _MAX_SHARE)):
        scores = {}
        for index, (weight, vector) in enumerate(zip(weights, vectors, strict=True)):
            new = [word for word in vector if word in unsaid]
            news = weight * sum(vector[word] ** 2 for word in new)
            if news >= _MIN_NEWS or not chosen:
                covers = weight * sum(unsaid[word] for word in new)
                scores[index] = news if len(chosen) % 2 else covers
        if not scores:
            break
        chosen.append(max(scores, key=scores.__getitem__))
        for word in vectors[chosen[-1]]:
            unsaid.pop(word, None)
    return " ".join(candidates[index] for index in sorted(chosen))


def similarity(one: Vector, other: Vector) -> float:
    return sum(weight * other.get(word, 0) for word, weight in one.items())


def _candidates(note: Note, wanted: set[str]) -> list[str]:
    """A caption's later sentences often lack their subject, so they need a word of the focus."""
    first, *later = filter(None, _SENTENCE_END.split(note.text))
    keywords = {word for word in wanted if len(word) > 3 or not word.isascii()}
    return [first, *(s for s in later if note.is_quoted or keywords.intersection(_words(s)))]


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _runs(text: str) -> list[tuple[str, ...]]:
    words = _words(text)
    return [tuple(words[at : at + _RUN]) for at in range(len(words) - _RUN + 1)]
