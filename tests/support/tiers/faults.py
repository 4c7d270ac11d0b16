"""Fault injection. The product has none of this code: tests patch it into a forked tier."""

import asyncio
import ctypes
import os
import signal
import socket
import threading
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.patience import PATIENCE_S, eventually
from tests.support.tiers.cues import namespace_of, root_hash_of

# A request with one of these cache salts triggers its fault. KILLS_* need `Fleet.supervised`.
KILLS_DECODERS = "poison"
KILLS_DECODERS_LATE = "late poison"
KILLS_ENCODERS = "tower poison"
NEEDS_TOO_MUCH_MEMORY = "too much memory"
IS_SLOW_IN_STEPS = "slow steps"
WAITS_FOR_TOWER = "no tower yet"

# The patch below recognises idle timers by this value, so no other timeout may have it.
IDLE_TIMEOUT_S = 1.25
_LONGEST_MACHINE_STALL_S = 30
_hog_is_coming, _timers_await_the_hog = threading.Event(), threading.Event()


@dataclass(frozen=True)
class Faults:
    """Controls the tiers through files in a folder. A test arms a stage with a fault."""

    folder: Path
    has_manual_idle_timers: bool = False

    def arm(self, stage, action="hold"):
        """The first process that reaches `stage` stops there.

        With "hold", it waits for `release`. With "wedge" it never goes on, and with "hog" it also
        keeps the GIL.
        """
        (self.folder / "arming").write_text(action)
        (self.folder / "arming").rename(self.folder / stage)

    def slow_each_layer(self, seconds):
        self.arm("layers", str(seconds))

    def keep_from_tower(self):
        """Until `release`, requests with WAITS_FOR_TOWER wait in the encoder and block nobody."""
        self.arm("no tower")

    def start_idle_timers(self):
        """Before this call no idle caller is dropped, so a slow machine cannot fail the test."""
        self.arm("idle timers")

    @contextmanager
    def without_watchdog_exit(self):
        """A watchdog reports a stall as usual, but does not end its tier within this block."""
        self.arm("spare")
        try:
            yield
        finally:
            (self.folder / "spare").unlink(missing_ok=True)

    def tower_order(self, *salts):
        """The salt of each unit that a tower has run, in order. Other salts are left out."""
        salt_of = {namespace_of(salt).hex(): salt for salt in salts}
        ran = (self.folder / "tower log").read_text().split()
        return [salt_of[namespace] for namespace in ran if namespace in salt_of]

    def crashing(self):
        """The ids of processes that a request froze since the last call. The test kills them."""
        files = list(self.folder.glob("*.crashing"))
        for file in files:
            file.unlink()
        return [int(file.stem) for file in files]

    def wait_until_reached(self):
        """Waits until a process reaches the armed stage, and returns its id."""
        return int(eventually(lambda: list(self.folder.glob("*.taken")))[0].stem)

    def release(self):
        for file in self.folder.iterdir():
            if file.name not in ("hosts", "spare", "tower log") and file.suffix != ".crashing":
                file.unlink(missing_ok=True)

    def name(self, *addresses):
        """Sets what `pool.test` resolves to."""
        (self.folder / "naming").write_text(" ".join(addresses))
        (self.folder / "naming").rename(self.folder / "hosts")

    def __call__(self):
        from tandem_decoder.engine import engine
        from tandem_decoder.model.transformer import Layer
        from tandem_encoder.families.smolvlm import tower
        from tandem_encoder.planning.planner import Planner
        from tandem_encoder.storage.source_cache import SourceCache
        from tandem_encoder.tower.pipeline import Pipeline
        from tandem_gateway.inputs import context_length

        _before(engine, "run_step", self._step)
        _before(Pipeline, "_run_tower", self._tower)
        _before(Layer, "__call__", self._slow_layer)
        _before(tower.Layer, "forward", self._slow_layer)
        _before(context_length, "resolve_max_tokens", lambda *_: self._reach("assemble"))
        self._before_coroutine(Planner, "plan")
        self._before_coroutine(SourceCache, "fill")
        self._resolve_from_file()
        self._wait_before_batches(Pipeline)
        self._spare_on_cue()
        _keep_short_timers_for_a_hog()
        if self.has_manual_idle_timers:
            self._start_idle_timers_on_cue()

    def _reach(self, stage):
        taken = self.folder / f"{os.getpid()}.taken"
        with suppress(FileNotFoundError):
            (self.folder / stage).rename(taken)
            action = taken.read_text()
            if action == "hog":
                _hog_is_coming.set()
                _timers_await_the_hog.wait()
                ctypes.PyDLL(None).sleep(3600)
            while action == "wedge" or taken.exists():
                time.sleep(0.01)

    def _slow_layer(self, *_):
        with suppress(FileNotFoundError):
            time.sleep(float((self.folder / "layers").read_text()))

    def _step(self, model, chunks, *_):
        sequences = [chunk.sequence for chunk in chunks]
        slow_salts = IS_SLOW_IN_STEPS, KILLS_DECODERS_LATE
        if any(_has_salt(sequence, salt) for sequence in sequences for salt in slow_salts):
            time.sleep(0.004)
        for sequence in sequences:
            is_late = sequence.num_output_tokens >= 30
            if _has_salt(sequence, KILLS_DECODERS_LATE if is_late else KILLS_DECODERS):
                self._crash()
            if _has_salt(sequence, NEEDS_TOO_MUCH_MEMORY):
                bytearray(1 << 60)
            if not sequence.num_output_tokens or is_late:
                self._reach("decode" if is_late else "prefill")

    def _tower(self, pipeline, units, abandoned):
        namespaces = [recipe.key[0] for recipe, _ in units]
        if namespace_of(KILLS_ENCODERS) in namespaces:
            self._crash()
        self._reach("fetch")
        with (self.folder / "tower log").open("a") as log:
            log.writelines(f"{namespace.hex()}\n" for namespace in namespaces)

    def _crash(self):
        """Freezes the process. It sends nothing more, but its peers can read what it has sent."""
        (self.folder / f"{os.getpid()}.crashing").touch()
        while True:
            os.kill(os.getpid(), signal.SIGSTOP)

    def _wait_before_batches(self, pipeline_class):
        original = pipeline_class._encode_batch

        async def patched(pipeline, batch, fetch):
            is_waiter = batch[0].key[0] == namespace_of(WAITS_FOR_TOWER)
            while is_waiter and (self.folder / "no tower").exists():
                await asyncio.sleep(0.02)
            return await original(pipeline, batch, fetch)

        pipeline_class._encode_batch = patched

    def _spare_on_cue(self):
        from tandem.process.watchdog import _Watchdog

        give_up = _Watchdog._exit_stalled

        def patched(*arguments):
            if not (self.folder / "spare").exists():
                give_up(*arguments)

        _Watchdog._exit_stalled = patched

    def _start_idle_timers_on_cue(self):
        from tandem_core.rpc import uploads

        original, uploads.IDLE_TIMEOUT_S = asyncio.timeout, IDLE_TIMEOUT_S

        @asynccontextmanager
        async def on_cue():
            def look():
                nonlocal next_look
                if (self.folder / "idle timers").exists():
                    timer.reschedule(loop.time() + IDLE_TIMEOUT_S)
                else:
                    next_look = loop.call_later(0.05, look)

            loop = asyncio.get_running_loop()
            async with original(None) as timer:
                next_look = loop.call_later(0.05, look)
                try:
                    yield timer
                finally:
                    next_look.cancel()

        asyncio.timeout = lambda delay: on_cue() if delay == IDLE_TIMEOUT_S else original(delay)

    def _before_coroutine(self, owner, stage):
        original = getattr(owner, stage)

        async def patched(*arguments, **options):
            await asyncio.to_thread(self._reach, stage)
            return await original(*arguments, **options)

        setattr(owner, stage, patched)

    def _resolve_from_file(self):
        original = socket.getaddrinfo

        def patched(host, *arguments, **options):
            hosts = (self.folder / "hosts").read_text().split() if host == "pool.test" else [host]
            if not hosts:
                raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
            return [entry for each in hosts for entry in original(each, *arguments, **options)]

        socket.getaddrinfo = patched


def _keep_short_timers_for_a_hog():
    """The watchdog's timers for a held GIL use the clock, so a busy machine could fire them."""
    from tandem.process.watchdog import _Watchdog

    set_timers = _Watchdog._set_timers

    def patched(watchdog):
        if _hog_is_coming.is_set():
            set_timers(watchdog)
            # This timer must fire last. If the machine stalls, a short one could fire first.
            signal.setitimer(signal.ITIMER_REAL, PATIENCE_S)
            _timers_await_the_hog.set()
        elif watchdog._timeout_s > _LONGEST_MACHINE_STALL_S:
            set_timers(watchdog)

    _Watchdog._set_timers = patched


def _before(owner, name, hook):
    original = getattr(owner, name)

    def patched(*arguments, **options):
        hook(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, patched)


def _has_salt(sequence, salt):
    return sequence.block_hash(-1) == root_hash_of(salt)
