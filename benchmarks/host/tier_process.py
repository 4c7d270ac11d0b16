"""Runs one tier of a checkout over the stand-in, and answers the benchmark's questions."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.host.profiles import Profiles

# In release 0.1.0, `tandem` is in services/.
_SOURCES = ("services", "gateway", "encoder_svc", "decoder_svc", ".")


def main(
    checkout: str, control: int, command: list[str], extra_s: float, is_profiled: bool
) -> None:
    tier, model = command[0], Path(command[1])
    # Media workers are new processes, which must import the same checkout.
    os.chdir(model)
    sys.path[:0] = paths = [str(Path(checkout, folder)) for folder in _SOURCES]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    # The tier would set this before it imports torch, but the stand-in imports torch first.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

    counters: Callable[[], dict[str, float]] = dict
    if tier != "gateway":
        from benchmarks.host.stand_in.work import DecoderWork, EncoderWork

        work = DecoderWork(model, extra_s) if tier == "decoder" else EncoderWork(model)
        counters = work.counters
    profiles = Profiles() if is_profiled else None
    threading.Thread(
        target=_answer, args=(Connection(control), counters, profiles), daemon=True
    ).start()
    if profiles:
        profiles.follow_new_threads()

    from tandem.cli import commands

    commands(command, prog_name="tandem")


def _answer(
    control: Connection, counters: Callable[[], dict[str, float]], profiles: Profiles | None
) -> None:
    loop_clock = time.pthread_getcpuclockid(threading.main_thread().ident)
    while True:
        try:
            request, *arguments = control.recv()
        except EOFError:
            return
        if profiles and request != "counters":
            getattr(profiles, request)(*arguments)
        own = {"process_s": time.process_time(), "loop_s": time.clock_gettime(loop_clock)}
        control.send(own | counters())


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
