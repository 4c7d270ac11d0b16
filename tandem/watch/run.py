"""Runs a watch from start to end. All decisions and all writes happen on one event loop."""

import asyncio
import logging
import os
import shutil
import signal
import tempfile
from collections import Counter
from contextlib import AbstractContextManager, ExitStack, aclosing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from tandem.batch.errors import printable
from tandem.batch.running.preflight import wait_for_server
from tandem.batch.still.reader import NoPicture, PictureReader
from tandem.batch.store.append_only_file import writing
from tandem.client.results import ModelInfo
from tandem.client.synchronous import Client
from tandem.watch.backlog import Backlog, Pending, Stage
from tandem.watch.job import Watch
from tandem.watch.sender import Sender
from tandem.watch.sources.follow import follow
from tandem.watch.sources.types import Notice, Plan, Source, Window
from tandem.watch.store.kept import prepare_clip_folder
from tandem.watch.store.output import Output
from tandem.watch.threads import in_thread
from tandem.watch.webhook import Webhook

# Together, these are under the 30 s that Kubernetes gives a pod to stop.
_FINISH_S, _DELIVER_S = 20, 5
_FIRST_ANSWER_S = 3  # After this, the sources are recorded while the server is waited for.
_TICK_S = 0.5
_KINDS = ("answered", "still", "offline", "behind", "failed")

log = logging.getLogger(__name__)


def run_watch(watch: Watch, connection: AbstractContextManager[Client]) -> Counter[str]:
    """Returns the number of new lines of each kind. Call it on the main thread, for its signals."""
    with ExitStack() as stack:
        output = Output(watch, stack)
        prepare_clip_folder(watch)
        client = stack.enter_context(connection)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # The loop resets them.
            stack.callback(signal.signal, number, signal.getsignal(number))
        shutil.rmtree(watch.scratch, ignore_errors=True)
        stack.callback(shutil.rmtree, watch.scratch, ignore_errors=True)
        reader = stack.enter_context(PictureReader(min(max(os.cpu_count() or 2, 2), 8)))
        try:
            asyncio.run(_Run(watch, client, output, reader).run())
        except ExceptionGroup as group:
            raise _first_of(group) from None
    log.info("Lines: %s", ", ".join(f"{output.counts[kind]} {kind}" for kind in _KINDS))
    return output.counts


def _first_of(error: Exception) -> Exception:
    return _first_of(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


class _Run:
    def __init__(self, watch: Watch, client: Client, output: Output, reader: PictureReader) -> None:
        self._watch, self._client, self._output, self._reader = watch, client, output, reader
        self._backlogs = {source: Backlog(output, watch.max_lag) for source in watch.sources}
        self._changed = {backlog: _Change() for backlog in self._backlogs.values()}
        self._sender = Sender(watch, client, reader, self._backlogs.values(), self._update)
        self._stop, self._hurry = asyncio.Event(), asyncio.Event()
        self._open_sources = len(watch.sources)
        self._is_done = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            model = tasks.create_task(self._find_model())
            await asyncio.wait([model], timeout=_FIRST_ANSWER_S)
            self._output.begin()
            self._stop_on_signals()
            state, url = self._output.state, self._watch.webhook
            webhook = Webhook(url, state, self._output.alerts.added) if url else None
            delivery = tasks.create_task(webhook.run()) if webhook else None

            await self._record(model)
            model.cancel()
            for backlog in self._backlogs.values():
                backlog.give_up()
            with state.transaction():
                self._output.alerts.end_at_stop()

            if webhook and delivery:
                webhook.stop()
                await asyncio.wait([delivery], timeout=_DELIVER_S)
                delivery.cancel()
            if count := state.count_undelivered():
                log.warning("Events that wait for the next run with --webhook: %d", count)

    async def _find_model(self) -> ModelInfo:
        model = await in_thread(partial(wait_for_server, self._client, self._watch.job))
        self._output.check_model(model)
        return model

    def _stop_on_signals(self) -> None:
        def stop() -> None:
            if self._stop.is_set():
                self._hurry.set()
            else:
                log.info(
                    "Stopping within %d s. Press Ctrl-C again to hurry", _FINISH_S + _DELIVER_S
                )
                self._stop.set()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
                asyncio.get_running_loop().add_signal_handler(number, stop)

    async def _record(self, model: "asyncio.Task[ModelInfo]") -> None:
        watch, output = self._watch, self._output
        assert watch.job.window is not None
        with writing(watch.scratch):
            watch.scratch.mkdir(exist_ok=True)
            # A killed run's child may write for a moment longer, so each run has its own folder.
            clips = Path(tempfile.mkdtemp(dir=watch.scratch))
        plan = Plan(watch.job.window, watch.job.overlap, clips, output.origin, output.state)
        log.info("Watching %s", printable(", ".join(source.name for source in watch.sources)))

        async def send() -> None:
            await self._sender.run(await model)

        work = [send(), self._tick()]
        for source, backlog in self._backlogs.items():
            work += [self._follow(source, backlog, plan), self._decode(backlog)]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
            await _wait_for_any(self._stop, self._is_done, timeout_s=watch.duration)
            self._stop.set()
            await _wait_for_any(self._hurry, self._is_done, timeout_s=_FINISH_S)
            for task in tasks:
                task.cancel()

    async def _follow(self, source: Source, backlog: Backlog, plan: Plan) -> None:
        async with aclosing(follow(source, plan, self._stop)) as events:
            async for event in events:
                if isinstance(event, Notice):
                    log.warning("%s", printable(f"{event.source}: {event.message}"))
                    continue
                if source.kind == "file":  # It has nothing to do with others in its directory.
                    event = replace(event, stream=event.source)
                stage = Stage.DECODING if self._watch.job.skip_still else Stage.WAITING
                backlog.add(Pending(event, stage) if isinstance(event, Window) else event)
                self._update(backlog)
                await asyncio.sleep(0)  # A source with many events must let the others run.
                is_live = getattr(event, "time", None) is not None
                while not (is_live or self._has_room(backlog)):
                    await self._changed[backlog].wait()
        self._open_sources -= 1
        self._update(backlog)

    def _has_room(self, backlog: Backlog) -> bool:
        return len(backlog) <= self._sender.concurrency.limit or self._stops_without_server

    @property
    def _stops_without_server(self) -> bool:
        return self._stop.is_set() and self._sender.is_waiting_for_server

    async def _decode(self, backlog: Backlog) -> None:
        while True:
            if not (pending := backlog.first(Stage.DECODING)):
                await self._changed[backlog].wait()
                continue
            # If decoding cannot keep up, it must not use all of a window's time.
            if pending.lag_s < self._watch.max_lag / 2:
                window = pending.window
                times_s = window.clip_start_s, window.clip_end_s
                with suppress(NoPicture):  # The server gets the window, and says what is wrong.
                    pending.scene = await in_thread(
                        partial(self._reader.scene, window.clip, *times_s)
                    )
            if pending.stage is Stage.DECODING:
                pending.stage = Stage.WAITING
            self._update(backlog)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            for backlog in filter(None, self._backlogs.values()):
                self._update(backlog)
            self._output.tick()

    def _update(self, backlog: Backlog) -> None:
        backlog.update()
        self._changed[backlog].notify()
        self._sender.wake.set()
        if not self._open_sources and (
            self._stops_without_server or not any(self._backlogs.values())
        ):
            self._is_done.set()


class _Change(asyncio.Event):
    def notify(self) -> None:
        """Wakes those who wait now. Later ones wait for the next change."""
        self.set()
        self.clear()


async def _wait_for_any(*events: asyncio.Event, timeout_s: float | None) -> None:
    waits = [asyncio.ensure_future(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
