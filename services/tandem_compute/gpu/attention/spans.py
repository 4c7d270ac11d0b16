"""Divides a step's attention into spans. The kernels read the spans from a list on the GPU.

A span is four int32s: its first row, its end row, and two values that only decode rows use. The
rows of a span belong to one sequence.
"""

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.integer]

SPAN_FIELDS = 4
SPAN_ROWS = 128
MAX_SPLITS = 32
# A step has at most this many more splits than decode rows. That is enough programs to fill a GPU.
EXTRA_SPLITS = 256
_MIN_SPLIT_TOKENS = 64


def write_prefills(target: Integers, first_rows: Integers, end_rows: Integers) -> None:
    """Cuts each sequence's rows into spans of up to SPAN_ROWS."""
    sequences, numbers = _numbered(-((first_rows - end_rows) // SPAN_ROWS))
    firsts = first_rows[sequences] + numbers * SPAN_ROWS
    _write(target, firsts, np.minimum(firsts + SPAN_ROWS, end_rows[sequences]))


def write_decodes(decodes: Integers, splits: Integers, rows: Integers, contexts: Integers) -> None:
    """Splits each row's context in proportion to its length, so that programs get similar work.

    `decodes` has one span for each row, with the position of its first split and its split count.
    `splits` has one span for each split, with its number within the row and that same count.
    """
    counts = 1 + contexts.astype(np.int64) * EXTRA_SPLITS // max(int(contexts.sum()), 1)
    counts = np.minimum(counts, np.minimum(1 + contexts // _MIN_SPLIT_TOKENS, MAX_SPLITS))
    _write(decodes, rows, rows + 1, counts.cumsum() - counts, counts)
    owners, numbers = _numbered(counts)
    split_rows = rows[owners]
    _write(splits, split_rows, split_rows + 1, numbers, counts[owners])


def _numbered(counts: Integers) -> tuple[Integers, Integers]:
    """For counts of [2, 1], returns the owners [0, 0, 1] and the numbers [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _write(target: Integers, *fields: Integers) -> None:
    """A list starts with one entry that holds its length."""
    entries = target.reshape(-1, SPAN_FIELDS)
    entries[0, 0] = count = len(fields[0])
    for column, values in enumerate(fields):
        entries[1 : 1 + count, column] = values
