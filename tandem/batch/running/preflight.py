"""Checks that the server is there and accepts the job's options, before any row is sent."""

import time
from contextlib import suppress

from tandem.batch.errors import BatchError, BatchStopped
from tandem.batch.job import Job
from tandem.batch.running.backoff import POLL_INTERVAL_S, RETRYABLE_ERRORS, Backoff
from tandem.client.inputs import Options
from tandem.client.results import Answer, ModelInfo
from tandem.client.synchronous import Client
from tandem_core.errors import TandemError
from tandem_core.rpc.channels import DESCRIBE_TIMEOUT_S

_CONNECT_TIMEOUT_S = 10  # Short, because a wrong address looks the same as an outage.


def check_server(client: Client, job: Job) -> ModelInfo:
    deadline = time.monotonic() + min(job.outage_timeout, _CONNECT_TIMEOUT_S)
    while True:
        try:
            model = client.describe(timeout=DESCRIBE_TIMEOUT_S)
            break
        except RETRYABLE_ERRORS as error:
            if time.monotonic() >= deadline:
                raise BatchStopped(str(error)) from error
            time.sleep(POLL_INTERVAL_S)
        except TandemError as error:
            raise BatchError(str(error)) from error
    with suppress(*RETRYABLE_ERRORS):  # The runner will wait for the server.
        _check_options(client, job, model)
    return model


def wait_for_server(client: Client, job: Job) -> ModelInfo:
    """`check_server` for a worker, which may start during an outage or an overload."""
    backoff = Backoff(client, job.outage_timeout)
    while True:
        try:
            model = client.describe(timeout=DESCRIBE_TIMEOUT_S)
            _check_options(client, job, model)
            return model
        except RETRYABLE_ERRORS as error:
            backoff.wait_out(error)
        except TandemError as error:
            raise BatchError(str(error)) from error


def check_same_model(model: ModelInfo, answer: Answer) -> None:
    if answer.fingerprint != model.fingerprint:
        raise BatchStopped(
            f"The server's model has changed from {model.fingerprint} to "
            f"{answer.fingerprint}, so the job has stopped. Bring the first one back, and run "
            "it again."
        )


def _check_options(client: Client, job: Job, model: ModelInfo) -> None:
    """Asks for one token with no media, so that a bad option does not fail every row."""
    try:
        prompt = max([job.prompt or "?", *job.ask.values()], key=len)
        one_token = job.options | Options(max_tokens=1, min_tokens=None)
        answer = client.ask(prompt, system=job.system, timeout=job.timeout, **one_token)
    except RETRYABLE_ERRORS:
        raise
    except TandemError as error:
        raise BatchError(f"No row could succeed: {error}") from error
    room = model.max_model_len - answer.usage.prompt_tokens
    max_tokens = job.options.get("max_tokens")
    if max_tokens is not None and not 0 < max_tokens <= room:
        raise BatchError(
            f"No row could succeed: --max-tokens is {max_tokens}, and the context has room for 1 "
            f"to {room} after the prompt's text alone."
        )
