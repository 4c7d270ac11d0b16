"""One run from start to end: prepare the requests, warm up, send, and compute the results."""

import asyncio
import logging
import resource
import signal
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, suppress

import uvloop
from tqdm import tqdm

from tandem.bench.load import LoadGenerator
from tandem.bench.report.caveats import caveats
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
    """After Ctrl-C, returns the results of the requests that had started."""
    _allow_many_connections()
    load = LoadGenerator(workload.max_concurrency)
    is_interrupted = False
    target: Target

    async def measure() -> None:
        nonlocal target
        with _cancel_on_termination():
            async with connecting as target:
                requests = await _prepare_requests(workload, target)
                await _warm_up(workload, target)
                log.info("Sending the requests")
                await load.run(requests, workload.due_times_s())

    try:
        uvloop.run(measure())
    except (KeyboardInterrupt, asyncio.CancelledError):
        is_interrupted = True
        if not load.records:
            raise KeyboardInterrupt from None
    notes = list(caveats(load, target, workload, options))
    results = results_of(load.records, target, workload, options, percentiles)
    return {"interrupted": is_interrupted, "notes": notes} | results


async def _prepare_requests(workload: Workload, target: Target) -> list[tuple[Kind, Send]]:
    requests = []
    total = workload.num_prompts
    for request in tqdm(workload.requests(), "Preparing", total, leave=False, disable=None):
        requests.append((request.kind, target.prepare(request)))
        await asyncio.sleep(0)  # Lets Ctrl-C cancel this loop.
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
                "To send the load anyway, give --num-warmups 0."
            ) from None


def _allow_many_connections() -> None:
    """Each open HTTP request takes a file descriptor, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


@contextmanager
def _cancel_on_termination() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP cancel this task, as asyncio does for Ctrl-C.

    Otherwise KeyboardInterrupt is raised in whichever task is running, and its record is lost.
    """
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.default_int_handler:
                signal.signal(number, lambda *_: loop.call_soon_threadsafe(task.cancel))
                stack.callback(signal.signal, number, signal.default_int_handler)
        yield
