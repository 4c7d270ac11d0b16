"""Holds work back while the server is away or full."""

import logging
import random
import time

from tandem.batch.errors import BatchError, BatchStopped, printable
from tandem.batch.job import Job
from tandem.client.inputs import Options
from tandem.client.results import ModelInfo
from tandem.client.synchronous import Client
from tandem_core.errors import (
    DeadlineExceeded,
    EmbeddingGone,
    InvalidApiKey,
    ModelMismatch,
    Overloaded,
    TandemError,
    Unavailable,
)
from tandem_core.rpc.channels import DESCRIBE_TIMEOUT_S

# Tiers can disagree on the model for a while during a rollout.
RETRYABLE_ERRORS = (Overloaded, Unavailable, EmbeddingGone, DeadlineExceeded, ModelMismatch)

_LOOK_EVERY_S = 0.25
_PATIENCE_AT_START_S = 10  # Short, since a wrong address looks the same as an outage.

log = logging.getLogger(__name__)


def first_contact(client: Client, job: Job) -> ModelInfo:
    give_up_at = time.monotonic() + min(job.outage_timeout, _PATIENCE_AT_START_S)
    while True:
        try:
            model = client.describe(timeout=DESCRIBE_TIMEOUT_S)
            break
        except TandemError as error:
            if not isinstance(error, RETRYABLE_ERRORS):
                raise BatchError(str(error)) from error
            if time.monotonic() >= give_up_at:
                raise BatchStopped(str(error)) from error
            time.sleep(_LOOK_EVERY_S)
    _try_options(client, job, model)
    return model


def _try_options(client: Client, job: Job, model: ModelInfo) -> None:
    """Asks for one token about no media, so that a bad option stops the job before any row."""
    try:
        messages = job.messages(job.prompt or "?")
        one_token = job.options | Options(max_tokens=1, min_tokens=None)
        answer = client.ask(messages, timeout=job.timeout, **one_token)
    except RETRYABLE_ERRORS:
        return  # The rows will wait for it.
    except TandemError as error:
        raise BatchError(f"No row could succeed: {error}") from error
    room = model.max_model_len - answer.usage.prompt_tokens
    if (max_tokens := job.options.get("max_tokens")) is not None and not 0 < max_tokens <= room:
        raise BatchError(
            f"No row could succeed: --max-tokens is {max_tokens}, and the context has room for 1 "
            f"to {room} after the prompt's text alone."
        )


def key_refused(error: InvalidApiKey) -> BatchError:
    """It is no row's fault, and no wait will mend it."""
    return BatchError(f"{error} The job has stopped. With a right key, run it again to resume.")


class Backoff:
    def __init__(self, client: Client, patience_s: float) -> None:
        self._retry_at = 0.0
        self._client = client
        self._patience_s = patience_s
        self._is_in_doubt = False
        self._announced = ""  # The code of the error that the user was last told of.
        self._since: float | None = None

    def served(self) -> None:
        """A request has left the server, so there is room for another."""
        self._since = None
        if not self._is_in_doubt:
            self._retry_at = 0.0

    def refused(self, error: Overloaded, *, is_idle: bool) -> None:
        # Spread out, so that the shards of a job do not all come back at once.
        wait_s = (error.retry_after_s or _LOOK_EVERY_S) * random.uniform(1, 1.5)
        self._retry_at = time.monotonic() + wait_s
        if is_idle:
            self._endure(error)

    def suspect(self) -> None:
        self._is_in_doubt, self._since = True, None
        self._retry_at = time.monotonic() + _LOOK_EVERY_S

    def is_over(self) -> bool:
        if time.monotonic() < self._retry_at:
            return False
        if self._is_in_doubt:
            try:
                self._client.describe(timeout=DESCRIBE_TIMEOUT_S)
            except InvalidApiKey as error:
                raise key_refused(error) from error
            except TandemError as error:
                self._retry_at = time.monotonic() + _LOOK_EVERY_S
                self._endure(error)
                return False
            if self._since is not None:
                log.warning("The server is back")
            self._is_in_doubt, self._announced, self._since = False, "", None
        return True

    def _endure(self, error: TandemError) -> None:
        if self._since is None:
            self._since = time.monotonic()
        if time.monotonic() - self._since >= self._patience_s:
            raise BatchStopped(
                f"The server has taken no work for {self._patience_s:g} s (--outage-timeout), so "
                f"the job has stopped. Run it again to resume. {error}"
            ) from error
        if self._announced != error.code:
            self._announced = error.code
            log.warning("Waiting up to %g s. %s", self._patience_s, printable(str(error)))
