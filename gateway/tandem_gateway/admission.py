"""Admission control for the HTTP and gRPC APIs: the gateway's memory, and each key's limits."""

import asyncio
import gc
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from typing import NamedTuple

from tandem_core.errors import InvalidMedia, Overloaded, RateLimited, Unavailable
from tandem_core.runtime.health import Health

# The memory that a request needs beside its own bytes. This also limits the number of requests.
_OVERHEAD_BYTES = 256 << 10
_LARGEST_SHARE_FOR_CHOICES = 0.3
# A key must leave this share of what it holds free, for the other keys. The limit is raised by the
# same share, so that a single key can use all of it.
_HEADROOM = 1 / 8
_RESUME_ALLOWANCE = 1 / 4
_MEMORY_RETRY_AFTER_S, _REQUESTS_RETRY_AFTER_S = 1.0, 0.25
_COUNT_TOKENS_EVERY_S = 1.0
_LARGE_BODY_BYTES = 4 << 20
_UNWIND_S = 0.05  # Time for a request's tasks to end.


class KeyLimits(NamedTuple):
    requests: int | None = None
    tokens_per_minute: int | None = None


class Usage(NamedTuple):
    total_bytes: int
    key_bytes: int
    key_requests: int


class Ledger:
    """What each key uses, by its label. The public attributes cover only this process."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self.bytes: Counter[str] = Counter()
        self.requests: Counter[str] = Counter()
        self._refilled_at: dict[str, float] = {}

    def transaction(self) -> AbstractContextManager[None]:
        return nullcontext()

    def usage(self, label: str) -> Usage:
        return Usage(self.total_bytes, self.bytes[label], self.requests[label])

    def add(self, label: str, size: int, requests: int) -> None:
        self.total_bytes += size
        self.bytes[label] += size
        self.requests[label] += requests

    def refilled_at(self, label: str) -> float:
        """The time from which the key has tokens left again."""
        return self._refilled_at.get(label, -math.inf)

    def set_refilled_at(self, label: str, at: float) -> None:
        self._refilled_at[label] = at


class AdmissionController:
    def __init__(
        self, health: Health, ledger: Ledger, max_bytes: int, limits: Mapping[str, KeyLimits]
    ) -> None:
        """`limits` has an entry for every label."""
        self.health = health
        self.ledger = ledger
        self._max_bytes = max_bytes
        self._limits = limits
        self._uncollected_bytes = 0

    @asynccontextmanager
    async def admit(
        self, label: str, body_size: int = 0, *, is_resumed: bool = False
    ) -> AsyncIterator["Charge"]:
        """Raises Overloaded or Draining on entry, and Draining later if a drain times out."""
        async with self.health.call():
            charge = Charge(self.ledger, label, self._limits[label], self._max_bytes, is_resumed)
            charge.open(body_size)
            try:
                yield charge
            finally:
                charge.close()
                if charge.body_size > _LARGE_BODY_BYTES:
                    self._collect_garbage_after(charge.body_size)

    def _collect_garbage_after(self, size: int) -> None:
        """Exceptions can keep a body in a reference cycle. Python would free it much later,
        because its collector counts objects and not bytes.
        """
        self._uncollected_bytes += size
        if self._uncollected_bytes > _HEADROOM * self._max_bytes:
            self._uncollected_bytes = 0
            asyncio.get_running_loop().call_later(_UNWIND_S, gc.collect)


class Charge:
    """What one request uses of the limits. A method that adds to it may raise Overloaded."""

    def __init__(
        self, ledger: Ledger, label: str, limits: KeyLimits, max_bytes: int, is_resumed: bool
    ) -> None:
        self.is_resumed = is_resumed
        self._ledger = ledger
        self._label = label
        self._limits = limits
        self._max_bytes = max_bytes
        self._bytes = 0
        self.body_size = 0
        self._requests = 0

    def open(self, body_size: int) -> None:
        with self._ledger.transaction():
            usage, limit = self._ledger.usage(self._label), self._limits.requests
            if limit and usage.key_requests >= limit:
                raise RateLimited(
                    f"This API key has {usage.key_requests:,} requests in flight, and a limit of "
                    f"{limit:,} (--max-requests-per-key). Try again when one has ended.",
                    retry_after_s=_REQUESTS_RETRY_AFTER_S,
                )
            self._check(usage, _OVERHEAD_BYTES + body_size)
            self._add(_OVERHEAD_BYTES + body_size, requests=1)
        self.body_size = body_size

    def close(self) -> None:
        self._add(-self._bytes, -self._requests)

    def end_request(self) -> None:
        """The request no longer counts as in flight. Its memory still counts."""
        if self._limits.requests:
            self._add(0, -self._requests)

    def check(self, more_bytes: int = 0) -> None:
        self._check(self._ledger.usage(self._label), more_bytes)

    def set_body_size(self, size: int) -> None:
        self._grow(size - self.body_size)
        self.body_size = size

    def add_choices(self, n: int) -> None:
        """Counts the extra choices (n - 1), because decoders never refuse them."""
        most = int(_LARGEST_SHARE_FOR_CHOICES * self._max_bytes)
        self._grow(min((n - 1) * _OVERHEAD_BYTES, most))

    def add_answer(self, size: int) -> None:
        """This never raises, because the work is done. New requests wait for the memory."""
        self._add(size)

    def check_tokens(self) -> None:
        if not (limit := self._limits.tokens_per_minute):
            return
        if (wait_s := self._ledger.refilled_at(self._label) - time.monotonic()) > 0:
            raise RateLimited(
                f"This API key has used its {limit:,} tokens a minute (--max-tokens-per-minute). "
                f"Try again in {wait_s:.1f} s.",
                retry_after_s=wait_s,
            )

    @contextmanager
    def spending_tokens(self, prompt_tokens: int, generated: Callable[[], int]) -> Iterator[None]:
        """Counts the prompt now, and the answer as it grows. No answer is cut off."""
        if not self._limits.tokens_per_minute:
            yield
            return
        with self._ledger.transaction():
            self.check_tokens()
            self._spend(prompt_tokens)
        counted = at_start = generated()
        timer: asyncio.TimerHandle

        def count_answer() -> None:
            nonlocal counted, timer
            with self._ledger.transaction():
                self._spend(generated() - counted)
            counted, timer = generated(), loop.call_later(_COUNT_TOKENS_EVERY_S, count_answer)

        loop = asyncio.get_running_loop()
        timer = loop.call_later(_COUNT_TOKENS_EVERY_S, count_answer)
        try:
            yield
        except (InvalidMedia, Overloaded, Unavailable):
            if generated() == at_start:  # The prompt may be sent again, so it is given back.
                counted += prompt_tokens
            raise
        finally:
            timer.cancel()
            with self._ledger.transaction():
                self._spend(generated() - counted)

    def _spend(self, tokens: int) -> None:
        """A token bucket that holds the tokens of one minute, and may be overdrawn."""
        assert self._limits.tokens_per_minute
        since = max(self._ledger.refilled_at(self._label), time.monotonic() - 60)
        refill_s = 60 * tokens / self._limits.tokens_per_minute
        self._ledger.set_refilled_at(self._label, since + refill_s)

    def _grow(self, size: int) -> None:
        if size > 0:
            with self._ledger.transaction():
                self.check(size)
                self._add(size)
        elif size:
            self._add(size)

    def _add(self, size: int, requests: int = 0) -> None:
        self._ledger.add(self._label, size, requests)
        self._bytes += size
        self._requests += requests

    def _check(self, usage: Usage, more: int) -> None:
        limit = self._max_bytes * (1 + _RESUME_ALLOWANCE if self.is_resumed else 1)
        free = (1 + _HEADROOM) * limit - (usage.total_bytes + more)
        if _HEADROOM * (usage.key_bytes + more) <= free:
            return
        # Every key can always make one small request.
        if usage.key_bytes == self._bytes and self._bytes + more <= 2 * _OVERHEAD_BYTES:
            return
        # A request that is larger than the limit runs when the gateway has little else.
        if usage.total_bytes - self._bytes <= _HEADROOM * self._max_bytes:
            return
        raise Overloaded(
            f"The server is busy, with {usage.total_bytes:,} bytes of requests in flight and a "
            f"limit of {self._max_bytes:,} (--max-inflight-mb). Try again in 1 s.",
            retry_after_s=_MEMORY_RETRY_AFTER_S,
        )
