"""Pauses new requests while the server is unavailable or overloaded."""

import logging
import math
import random
import time

from tandem.batch.errors import BatchStopped, printable
from tandem.client.synchronous import Client
from tandem_core.errors import (
    DeadlineExceeded,
    EmbeddingGone,
    InvalidApiKey,
    ModelMismatch,
    Overloaded,
    RateLimited,
    TandemError,
    Unavailable,
)
from tandem_core.rpc.channels import DESCRIBE_TIMEOUT_S

# ModelMismatch is retried because the tiers can serve different models during a rollout.
RETRYABLE_ERRORS = (Overloaded, Unavailable, EmbeddingGone, DeadlineExceeded, ModelMismatch)

POLL_INTERVAL_S = 0.25

log = logging.getLogger(__name__)


class Backoff:
    def __init__(self, client: Client, timeout_s: float) -> None:
        self._retry_at = 0.0
        self._rate_limited_until = 0.0  # An answer does not end this wait.
        self._client = client
        self._timeout_s = timeout_s
        self._needs_probe = False  # If true, DescribeModel must succeed before the next request.
        self._logged_code = ""  # The code of the last error that was logged.
        self._outage_started_at: float | None = None

    def on_answer(self) -> None:
        """A finished request makes room on the server, so the wait after an overload ends."""
        self._outage_started_at = None
        if not self._needs_probe:
            self._retry_at = 0.0

    def on_overload(self, error: Overloaded, *, is_idle: bool) -> None:
        if isinstance(error, RateLimited):
            self._on_rate_limit(error)
            return
        # Jitter keeps the shards of a job from all retrying at the same moment.
        wait_s = (error.retry_after_s or POLL_INTERVAL_S) * random.uniform(1, 1.5)
        self._retry_at = time.monotonic() + wait_s
        if is_idle:  # The server is serving none of this job's requests, which is an outage.
            self._check_outage_timeout(error)

    def on_retryable_error(self) -> None:
        self._needs_probe = True
        self._outage_started_at = None
        self._retry_at = time.monotonic() + POLL_INTERVAL_S

    def wait_out(self, error: TandemError) -> None:
        """Sleeps until the next try. Raises if the outage has lasted too long."""
        self._check_outage_timeout(error)
        time.sleep((error.retry_after_s or POLL_INTERVAL_S) * random.uniform(1, 1.5))

    def may_send(self) -> bool:
        if time.monotonic() < max(self._retry_at, self._rate_limited_until):
            return False
        if self._needs_probe:
            try:
                self._client.describe(timeout=DESCRIBE_TIMEOUT_S)
            except InvalidApiKey:  # This is not an outage, and the runner reports it.
                raise
            except TandemError as error:
                self._retry_at = time.monotonic() + POLL_INTERVAL_S
                self._check_outage_timeout(error)
                return False
            if self._outage_started_at is not None:
                log.warning("The server is back")
            self._needs_probe = False
            self._logged_code = ""
            self._outage_started_at = None
        return True

    def _on_rate_limit(self, error: RateLimited) -> None:
        """The server works, so this is no outage, however long it lasts."""
        self._outage_started_at = None
        retry_at = time.monotonic() + error.retry_after_s + random.uniform(0, POLL_INTERVAL_S)
        # A short wait is for the key's requests in flight, and the next answer makes room there.
        if error.retry_after_s <= POLL_INTERVAL_S:
            self._retry_at = retry_at
        else:
            self._rate_limited_until = retry_at
        if self._logged_code != "rate_limited":
            self._logged_code = "rate_limited"
            log.warning("The job slows down to its key's limit. %s", printable(str(error)))

    def _check_outage_timeout(self, error: TandemError) -> None:
        if self._outage_started_at is None:
            self._outage_started_at = time.monotonic()
        if time.monotonic() - self._outage_started_at >= self._timeout_s:
            raise BatchStopped(
                f"The server has taken no work for {self._timeout_s:g} s (--outage-timeout), so "
                f"the job has stopped. Run it again to resume. {error}"
            ) from error
        if self._logged_code != error.code:
            self._logged_code = error.code
            limit = (
                f"up to {self._timeout_s:g} s" if self._timeout_s < math.inf else "for the server"
            )
            log.warning("Waiting %s. %s", limit, printable(str(error)))
