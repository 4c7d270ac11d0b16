"""Helpers for asyncio tasks."""

import asyncio
import logging
import os

log = logging.getLogger(__name__)


def exit_if_failed(task: asyncio.Task[None]) -> None:
    """A done callback for a task that the tier needs. Without the task, the tier would hang."""
    if not task.cancelled() and task.exception():
        log.critical("A background task failed", exc_info=task.exception())
        os._exit(1)


def task_is_cancelled() -> bool:
    """gRPC also raises CancelledError when only the call was cancelled, and the task was not."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
