"""Where a sequence's recurrent state is kept. The scheduler decides, and the kernels follow."""

from collections.abc import Sequence
from typing import NamedTuple

NO_STATE = -1  # In place of a slot of a StateCache.


class StateSlots(NamedTuple):
    """The slots of the StateCaches that a sequence uses in a step.

    A slot that one sequence writes in a step must not be read or written by another in that step.
    """

    source: int  # Has the state before the first row: `own`, a saved one, or NO_STATE for zeros.
    own: int  # Gets the state after the last row.
    # Each (tokens, slot) also gets the state after that many tokens, with start < tokens <= end.
    # No two have the same tokens or slot, and no slot is `source` or `own`.
    saves: Sequence[tuple[int, int]] = ()
