"""One run from end to end: make the requests, warm up, send, and sum up."""

import asyncio
import logging
import resource
import signal
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, suppress

import uvloop
from tqdm import tqdm

from tandem.bench.load import LoadGenerator
from tandem.bench.report.caveats import notes_on
from tandem.bench.report.results import results_of
from tandem.bench.targets.base import Options, Send, Target
from tandem.bench.targets.reply import Failure
from tandem.bench.workload.files import Kind
from tandem.bench.workload.requests import Workload
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Json

log = logging.getLogger(__name__)


def run(
    connecting: AbstractAsyncContextManager[Target],
    workload: Workload,
    options: Options,
    percentiles: Sequence[float],
) -> Json:
    """After Ctrl-C, the results are those so far."""
    _allow_many_connections()
    load, is_interrupted = LoadGenerator(workload.max_concurrency), False
    target: Target

    async def measure() -> None:
        nonlocal target
        with _cancelled_by_termination():
            async with connecting as target:
                requests = await _prepared(workload, target)
                await _warm_up(workload, target)
                log.info("Sending the requests")
                await load.run(requests, workload.due_times_s())

    try:
        uvloop.run(measure())
    except (KeyboardInterrupt, asyncio.CancelledError):
        is_interrupted = True
        if not load.outcomes:
            raise KeyboardInterrupt from None
    notes = list(notes_on(load, target, workload, options))
    results = results_of(load.outcomes, target, workload, options, percentiles)
    return {"interrupted": is_interrupted, "notes": notes} | results


async def _prepared(workload: Workload, target: Target) -> list[tuple[Kind, Send]]:
    requests = []
    for request in tqdm(
        workload.requests(), "Preparing", workload.num_prompts, False, disable=None
    ):
        requests.append((request.kind, target.prepare(request)))
        await asyncio.sleep(0)  # Or Ctrl-C would wait for them all.
    return requests


async def _warm_up(workload: Workload, target: Target) -> None:
    if workload.num_warmups:
        log.info("Warming up")
    for request in workload.warm_ups():
        try:
            await target.prepare(request)()
        except Failure as failure:
            raise StartupError(
                f"The {request.kind} request to warm up failed ({failure.cause}): {failure}\n"
                "To send the load all the same, give --num-warmups 0."
            ) from None


def _allow_many_connections() -> None:
    """Each open HTTP request takes a descriptor, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextmanager
def _cancelled_by_termination() -> Iterator[None]:
    """As asyncio does for Ctrl-C. An exception raised in whichever task runs would lose it."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    with ExitStack() as stack:
        for stop in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(stop) is signal.default_int_handler:
                signal.signal(stop, lambda *_: loop.call_soon_threadsafe(task.cancel))
                stack.callback(signal.signal, stop, signal.default_int_handler)
        yield
