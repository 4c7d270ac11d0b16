"""Chooses where a request's CPU work runs, so that one caller's large requests delay no other."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

# Rough costs, for estimates. Only their order of magnitude matters.
BYTE_S = 5e-9  # To decode and hash a byte of media.
CHARACTER_S = 3e-7  # To tokenise a character.
VALUE_S = 1e-5  # To handle a field, a list item or a token in Python.

SHORT_S = 1e-3  # For less work than this, a thread would cost more than it saves.
_LONG_S = 0.05

Result = TypeVar("Result")


async def run(tenant: bytes, estimate_s: float, work: Callable[[], Result]) -> Result:
    """A tenant's long work runs in one thread. So it cannot fill the shared threads, and the
    temporary memory of its requests does not add up.
    """
    if estimate_s < SHORT_S:
        return work()
    threads = _thread_of(tenant) if estimate_s > _LONG_S else None
    return await asyncio.get_running_loop().run_in_executor(threads, work)


@functools.cache
def _thread_of(tenant: bytes) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "large requests")
