"""The result of one request, a Reply or a Failure. It is the same for HTTP and gRPC."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from tandem.batch.errors import printable

_MAX_MESSAGE_CHARS = 500


class Failure(Exception):
    """Failures with the same `cause` are counted together. The text may come from a server."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(printable(message[:_MAX_MESSAGE_CHARS]))
        self.cause = printable(cause)

    @classmethod
    def of_timeout(cls, timeout_s: float) -> "Failure":
        return cls("timeout", f"The answer had not ended after {timeout_s:g} s.")


class ChunkArrival(NamedTuple):
    """When a chunk with tokens arrived."""

    at: float
    tokens: int | None  # Known only where the server sends token ids.


@dataclass(slots=True)
class Reply:
    """A complete answer. Times are from `time.perf_counter`. None means not reported."""

    sent_at: float
    ended_at: float = 0
    arrivals: list[ChunkArrival] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    timings: Mapping[str, float] = field(default_factory=dict)  # With the server's own names.

    @property
    def first_token_s(self) -> float | None:
        """None if the answer is empty."""
        return self.arrivals[0].at - self.sent_at if self.arrivals else None

    @property
    def total_s(self) -> float:
        return self.ended_at - self.sent_at

    @property
    def itl_s(self) -> list[float]:
        """Inter-token latencies, measured between chunks. A chunk may hold several tokens."""
        return [later.at - earlier.at for earlier, later in pairwise(self.arrivals)]

    @property
    def output_tokens(self) -> int:
        """The server's count if it sent one. Otherwise a chunk without ids counts as one token."""
        if self.completion_tokens is not None:
            return self.completion_tokens
        return sum(arrival.tokens or 1 for arrival in self.arrivals)

    @property
    def per_token_s(self) -> float | None:
        """Time per output token (TPOT) after the first chunk. None if there was only one chunk."""
        if len(self.arrivals) < 2:
            return None
        first, last = self.arrivals[0], self.arrivals[-1]
        # Without token ids, last tokens that have no text cannot be seen. So use the end time.
        last_at = last.at if last.tokens else self.ended_at
        later_tokens = self.output_tokens - (first.tokens or 1)
        return (last_at - first.at) / later_tokens if later_tokens > 0 else None
