"""Captions 248,667 videos while processes are killed and frozen (Linux only).

    python -m benchmarks.faults.full_job [--rows N] [--folder FOLDER --minutes M]

Two encoders and two decoders serve a tiny random model. The first of each gets no faults, so a leak
in them grows for the whole run. With --minutes the job stops early, and the same --folder resumes
it. Exits with 1 on a lost, doubled or wrong line, or on a leak.
"""

import math
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

from benchmarks.faults.job import Fault, FaultyRun, parser_for
from benchmarks.faults.pool import Replica, Service, replicas_in, running, tiny_model_in
from benchmarks.faults.videos import Videos

# The gateway and the job each get a fault once in so many rounds, so they live long enough to leak.
ROUNDS = 3


@contextmanager
def killed(service: Service) -> Iterator[None]:
    service.stop(signal.SIGKILL)
    service.start()
    yield


@contextmanager
def frozen(service: Service) -> Iterator[None]:
    service.process.suspend()
    try:
        yield
    finally:
        service.process.resume()


@contextmanager
def workers_get(number: signal.Signals, encoder: Replica) -> Iterator[None]:
    """The encoder itself must replace these workers."""
    for worker in encoder.process.children():
        with suppress(psutil.NoSuchProcess):
            worker.send_signal(number)
    yield


def faults(run: FaultyRun) -> Iterator[Fault]:
    encoder, decoder, gateway = (
        run.pool.replicas[name] for name in ("encoder-2", "decoder-2", "gateway-1")
    )
    for number in count():
        yield "decoder killed", killed(decoder)
        yield "encoder killed", killed(encoder)
        if number % ROUNDS == 0:
            yield "job killed", killed(run.job)
            if number // ROUNDS % 2:
                yield "gateway frozen", frozen(gateway)
            else:
                yield "gateway killed", killed(gateway)
        yield "media worker killed", workers_get(signal.SIGKILL, encoder)
        yield "decoder frozen", frozen(decoder)
        yield "encoder frozen", frozen(encoder)
        yield "media worker frozen", workers_get(signal.SIGSTOP, encoder)


def main() -> int:
    parser = parser_for(__doc__, rows=248_667)
    parser.add_argument("--minutes", type=float, default=math.inf)
    parser.add_argument("--ignore-growth", action="store_true", help="if too short to warm up")
    args = parser.parse_args()
    if args.minutes < math.inf and not args.folder:
        parser.error("--minutes needs --folder, or the job could not resume")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.folder or Path(scratch)).resolve()
        videos = Videos(folder, args.rows)
        videos.write()
        with running(tiny_model_in(folder), replicas_in(folder)) as pool:
            run = FaultyRun(folder, videos, pool)
            has_ended = run.run(faults(run), args.fault_every, args.fault_lasts, 60 * args.minutes)
            is_right = run.report_pool(checks_growth=not args.ignore_growth)
            if has_ended:
                is_right &= run.report_lines()
            else:
                print("The job is not finished. Run the same command to go on.")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
