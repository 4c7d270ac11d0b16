"""Checks and times Tandem on one GPU. It writes report.md, report.json and report.log into OUT."""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_report import plan
from benchmarks.gpu_report.report import Report
from benchmarks.gpu_report.scheduler import Scheduler


def main() -> None:
    flags = _parse()
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    jobs = plan.jobs_of(flags.only)
    models = list(dict.fromkeys(job.model for job in jobs if job.model))
    report = Report(flags.out, [plan.SETUP, *jobs], is_dry_run=flags.rehearse)
    parent = flags.scratch or plan.scratch_parent(models, is_dry_run=flags.rehearse)
    with tempfile.TemporaryDirectory(prefix="tandem-gpu-report-", dir=parent) as scratch:
        options = plan.Options(scratch, models, flags.rehearse, flags.deterministic)
        try:
            _run(jobs, options, report, flags)
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
    print(report.markdown())
    print(f"This report and its log are in {flags.out}.")
    if not report.has_passed or (flags.require_goals and report.missed_goals):
        sys.exit(1)


def _run(
    jobs: list[plan.Job], options: plan.Options, report: Report, flags: argparse.Namespace
) -> None:
    # A dry run's time depends on the CPU, so only each job's own deadline limits it.
    seconds = float("inf") if flags.rehearse else 60 * flags.minutes
    scheduler, started_at = Scheduler(report, options), time.monotonic()
    scheduler.run([plan.SETUP], until=started_at + seconds)
    if not options.sizes_file.exists():
        return
    unwritten = [job for job in jobs if job.model and not options.has_checkpoint(job.model)]
    for job in unwritten:
        report.skip(job, "not run", "The setup did not write its checkpoint.")
    jobs = [job for job in jobs if job not in unwritten]
    scheduler.gpu_gigabytes = report.facts.get(plan.GPU_MEMORY)
    checks = [job for job in jobs if not job.is_timed]
    timings = [job for job in jobs if job.is_timed]
    share = plan.SHARE_FOR_CHECKS if timings else 1
    scheduler.run(checks, until=started_at + share * seconds)
    scheduler.run(timings, until=started_at + seconds)


def _parse() -> argparse.Namespace:
    stages = "\n".join(f"  {name:15}{purpose}" for name, purpose in plan.STAGES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_report",
        description=__doc__,
        epilog=f"stages:\n{stages}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("out", metavar="OUT", type=_new_folder, help="the folder for the report")
    parser.add_argument(
        "--only",
        metavar="STAGES",
        type=_selection,
        action="extend",
        help="stages or jobs, with commas, such as kernels,serve:glm-4.5v",
    )
    parser.add_argument(
        "--rehearse",
        "--dry-run",
        action="store_true",
        help="run the same code on a CPU at small sizes, and record no speed",
    )
    parser.add_argument(
        "--deterministic", action="store_true", help="start the timed servers with this flag"
    )
    parser.add_argument(
        "--require-goals", action="store_true", help="fail if a speed misses its goal, too"
    )
    parser.add_argument(
        "--minutes",
        type=_positive,
        default=plan.MINUTES,
        help="stop after this long (default: %(default)s)",
    )
    parser.add_argument(
        "--scratch",
        metavar="FOLDER",
        type=_new_folder,
        help="where the checkpoints are kept meanwhile (default: memory, if there is enough)",
    )
    return parser.parse_args()


def _selection(text: str) -> list[str]:
    known = [*plan.STAGES, *(job.name for job in plan.JOBS)]
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in known:
            choices = ", ".join(dict.fromkeys(known))
            raise argparse.ArgumentTypeError(f"{name!r} is no stage or job. These are: {choices}")
    return names


def _new_folder(text: str) -> Path:
    try:
        Path(text).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot make this folder: {error}") from error
    return Path(text).resolve()


def _positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


if __name__ == "__main__":
    main()
