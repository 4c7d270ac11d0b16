"""What became of one request, in the same terms for every server and protocol."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from tandem.batch.errors import printable

_LONGEST_MESSAGE = 500


class Failure(Exception):
    """Failures with the same `cause` are counted together. Both texts may be a server's."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(printable(message[:_LONGEST_MESSAGE]))
        self.cause = printable(cause)

    @classmethod
    def of_timeout(cls, timeout_s: float) -> "Failure":
        return cls("timeout", f"The answer had not ended after {timeout_s:g} s.")


class ChunkArrival(NamedTuple):
    """A chunk that brought tokens."""

    at: float
    tokens: int | None  # Known only where the server sends token ids.


@dataclass(slots=True)
class Reply:
    """A whole answer. Moments are on `time.perf_counter`'s clock, and None is "not told"."""

    sent_at: float
    ended_at: float = 0
    arrivals: list[ChunkArrival] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    timings: Mapping[str, float] = field(default_factory=dict)  # As the server names them.

    @property
    def first_token_s(self) -> float | None:
        """None if the answer is empty."""
        return self.arrivals[0].at - self.sent_at if self.arrivals else None

    @property
    def total_s(self) -> float:
        return self.ended_at - self.sent_at

    @property
    def pauses_s(self) -> list[float]:
        """Between chunks, as a reader sees them, however many tokens each one holds."""
        return [later.at - earlier.at for earlier, later in pairwise(self.arrivals)]

    @property
    def output_tokens(self) -> int:
        """The server's own count. Without one, a chunk of unknown size is taken for one token."""
        if self.completion_tokens is not None:
            return self.completion_tokens
        return sum(arrival.tokens or 1 for arrival in self.arrivals)

    @property
    def per_token_s(self) -> float | None:
        """The mean over the tokens after the first chunk. None if all came in that one."""
        if len(self.arrivals) < 2:
            return None
        first, last = self.arrivals[0], self.arrivals[-1]
        # Without ids, tokens that have no text show only in when the answer ends.
        last_at = last.at if last.tokens else self.ended_at
        later_tokens = self.output_tokens - (first.tokens or 1)
        return (last_at - first.at) / later_tokens if later_tokens > 0 else None
