"""Runs `tandem batch` on a pool while faults happen, and checks every line that it wrote."""

import argparse
import json
import random
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.faults.growth import Growth, Watched
from benchmarks.faults.pool import Pool, Service, first_traceback, outcomes
from benchmarks.faults.videos import FRAMES_PER_ROW, Videos
from tandem.cli.batch import STOPPED

CALM_SAMPLE = 1000
# A name, and a context in which the fault lasts. Leaving the context repairs the pool.
Fault = tuple[str, AbstractContextManager[object]]


def parser_for(description: str, rows: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--rows", type=int, default=rows)
    parser.add_argument("--fault-every", type=float, default=30, help="seconds")
    parser.add_argument("--fault-lasts", type=float, default=20, help="seconds")
    parser.add_argument("--folder", type=Path, help="keeps the files, so that a run can resume")
    return parser


class Job(Service):
    def __init__(self, folder: Path, manifest: Path, pool: Pool) -> None:
        self.output = folder / "captions.jsonl"
        self.runs_again = 0
        flags = [f"--output={self.output}", f"--server={pool.of('gateway')[0].address}"]
        flags += ["--prompt=What happens?", f"--num-frames={FRAMES_PER_ROW}", "--max-tokens=12"]
        super().__init__(folder, ["batch", str(manifest), "--concurrency=64", *flags])

    def runs_after(self, seconds: float) -> bool:
        """Starts the job again if it asks for that, as when it starts beside a frozen gateway."""
        ends_at = time.monotonic() + seconds
        with suppress(psutil.TimeoutExpired):
            while self.process.wait(max(ends_at - time.monotonic(), 0)) == STOPPED:
                self.runs_again += 1
                self.start()
            return False
        return True

    def lines(self, suffix: str = ".jsonl") -> Iterator[dict[str, Any]]:
        with self.output.with_suffix(suffix).open() as file:
            yield from map(json.loads, file)


class FaultyRun:
    def __init__(self, folder: Path, videos: Videos, pool: Pool) -> None:
        self.pool, self._videos = pool, videos
        self.job = Job(folder / f"job-{videos.rows}", videos.manifest, pool)
        self._calm_folder = folder / f"calm-{videos.rows}"
        self._counts: Counter[str] = Counter()
        self._growth = Growth(self._watched, every_s=5)

    def run(self, faults: Iterator[Fault], every_s: float, lasts_s: float, most_s: float) -> bool:
        """Returns whether the job has ended by itself."""
        self.job.start()
        started_at = next_at = time.monotonic()
        try:
            with self._growth.sampling():
                for name, fault in faults:
                    next_at = max(next_at + every_s, time.monotonic())
                    if not self.job.runs_after(next_at - time.monotonic()):
                        return True
                    if time.monotonic() - started_at > most_s:
                        break
                    self.pool.wait_until_whole()
                    print(f"{time.monotonic() - started_at:6.0f} s  {name}", flush=True)
                    self._counts[name] += 1
                    with fault:
                        self.job.runs_after(lasts_s)
            return False
        finally:
            print(f"The job ran for {time.monotonic() - started_at:.0f} s.")
            self.job.stop(signal.SIGTERM)

    def report_pool(self, checks_growth: bool) -> bool:
        for name, count in sorted(self._counts.items()):
            print(f"{count:8} {name}")
        print(f"{self.job.runs_again:8} times the job stopped, and asked to be run again")
        held, ended = self.pool.held_when_idle(), outcomes(self.pool)
        retried = ended.pop("failover", 0)
        for outcome, count in ended.most_common():
            print(f"{count:8} requests ended as {outcome}")
        print(f"{retried:8} failovers and retries")
        print(f"{held:8} requests, leases, blocks or bytes still held")
        is_flat = self._growth.report() or not checks_growth
        traceback = first_traceback([self.job, *self.pool.replicas.values()])
        print(traceback)
        return is_flat and retried > 0 and not held and not traceback

    def report_lines(self) -> bool:
        videos = self._videos
        good_ids = set(range(videos.rows)) - videos.bad_ids
        sample = set(random.Random(0).sample(sorted(good_ids), min(CALM_SAMPLE, len(good_ids))))
        captioned: Counter[int] = Counter()
        answers, from_cache = {}, 0
        for line in self.job.lines():
            captioned[line["id"]] += 1
            from_cache += line["timings"]["tower_s"] == 0
            if line["id"] in sample:
                answers[line["id"]] = _answer_in(line)
        failed = Counter(line["id"] for line in self.job.lines(".errors.jsonl"))

        calm = Job(
            self._calm_folder, videos.write_manifest("calm.jsonl", sorted(sample)), self.pool
        )
        calm.start()
        calm.process.wait()
        expected = {line["id"]: _answer_in(line) for line in calm.lines()}
        equal = sum(answers.get(number) == answer for number, answer in expected.items())
        different = len({caption for caption, _ in expected.values()})

        once = sum(captioned[number] == 1 for number in good_ids)
        refused = sum(failed[number] == 1 for number in videos.bad_ids)
        print(f"{once:8} of {len(good_ids)} good rows have one line, among {captioned.total()}")
        print(
            f"{refused:8} of {len(videos.bad_ids)} bad files have one error, among {failed.total()}"
        )
        print(f"{equal:8} of {len(sample)} captions equal a calm run's, of {different} different")
        print(f"{from_cache:8} rows did not run the tower, because a cache had their frames")
        return (
            captioned == Counter(good_ids)
            and failed == Counter(videos.bad_ids)
            and equal == len(sample)
            and from_cache < len(good_ids) / 10
            # If most captions were the same, a caption in the wrong row would not show.
            and different > len(sample) / 2
        )

    def _watched(self) -> Iterator[Watched]:
        for service in (*self.pool.replicas.values(), self.job):
            yield service.name, service.process, service.scratch
        for worker in self.pool.replicas["encoder-1"].process.children()[:1]:
            yield "media worker", worker, None


def _answer_in(line: dict[str, Any]) -> tuple[str, list[float]]:
    return line["caption"], line["timestamps_s"]
