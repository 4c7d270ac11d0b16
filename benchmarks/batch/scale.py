"""Measures a batch job's own CPU time on a long manifest, and its time to resume (Linux only).

    python -m benchmarks.batch.scale [--rows N] [--parquet]

The first run does 99% of the rows with a fake client that answers at once, so it measures only the
runner. Then the real command resumes the job, with a tiny random model.
Exits with 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Self

from tandem import Answer, Client, launch, run_batch

PROMPT = "Describe the video."
CAPTION = "A customer walks past the shelves, picks up a bottle and takes it to the till. " * 4
PARTS = 10


class InstantClient(Client):
    """Returns the same answer at once. It also acts as the stream, which is always empty."""

    def __init__(self, address: str, answer: Answer) -> None:
        super().__init__(address)
        self.answer = answer
        self.cpu_s = array("f")  # The process's CPU time at each request.

    def stream(self, *_: Any, **__: Any) -> Any:
        self.cpu_s.append(time.process_time())
        return self

    def __iter__(self) -> Iterator[object]:
        return iter(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


def write_manifest(path: Path, rows: int) -> None:
    with path.with_suffix(".jsonl").open("w") as file:
        for number in range(rows):
            row = {"id": number, "video_path": "clip.mp4", "title": f"Camera {number % 97}"}
            print(json.dumps(row | {"duration": 60.04, "split": "train"}), file=file)
    if path.suffix == ".parquet":
        from pyarrow import json as arrow_json
        from pyarrow import parquet

        parquet.write_table(arrow_json.read_json(path.with_suffix(".jsonl")), path)


def peak_mb(process: int | str) -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def first_run(address: str, manifest: Path, output: Path) -> tuple[list[float], float]:
    """Returns the CPU ms for a row in each tenth of the job, and the peak memory in MB."""
    with Client(address) as client:
        answer = client.ask(PROMPT, manifest.with_name("clip.mp4"), num_frames=8, max_tokens=4)
    answer = replace(answer, choices=(replace(answer.choices[0], text=CAPTION),))
    instant = InstantClient(address, answer)
    run_batch(instant, manifest, output, prompt=PROMPT, num_frames=8, max_tokens=4, progress=False)
    size = (len(instant.cpu_s) - 2) // PARTS
    marks = instant.cpu_s[1::size]
    costs_ms = [1000 * (marks[part + 1] - marks[part]) / size for part in range(PARTS)]
    return costs_ms, peak_mb("self")


def resume(client: Client, manifest: Path, output: Path) -> tuple[float, float]:
    """Returns the seconds until the first new caption, and the peak memory in MB by then."""
    command = [sys.executable, "-m", "tandem", "batch", str(manifest), f"--output={output}"]
    command += [f"--server={client.address}", f"--prompt={PROMPT}"]
    size, started = output.stat().st_size, time.perf_counter()
    with subprocess.Popen([*command, "--num-frames=8", "--max-tokens=4"]) as process:
        while output.stat().st_size == size:
            assert process.poll() is None, "the job did not resume"
            time.sleep(0.01)
        seconds = time.perf_counter() - started
        peak = peak_mb(process.pid)
        process.terminate()
    return seconds, peak


def main() -> int:
    # Imported here, so that the first run's process does not load torch.
    from tests.support.messages import clip
    from tests.support.models import tiny_model

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=250_000)
    parser.add_argument("--parquet", action="store_true")
    args = parser.parse_args()
    rows, suffix = args.rows, "parquet" if args.parquet else "jsonl"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        manifest, output = folder / f"videos.{suffix}", folder / "captions.jsonl"
        (folder / "clip.mp4").write_bytes(clip())
        (folder / "model").mkdir()
        with launch(tiny_model.write(folder / "model")) as client:
            write_manifest(manifest, rows * 99 // 100)
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                run = process.submit(first_run, client.address, manifest, output)
                costs_ms, first_mb = run.result()
            write_manifest(manifest, rows)
            seconds, resumed_mb = resume(client, manifest, output)

    print("\nCPU ms a row, in each tenth:", *(f"{cost:.3f}" for cost in costs_ms))
    figures = [
        ("last / first tenth, CPU a row", costs_ms[-1] / costs_ms[0], 1.25),
        ("first run, peak MB", first_mb, 300),
        ("resuming, s for 250,000 rows", seconds * 250_000 / rows, 10),
        ("resuming, peak MB", resumed_mb, 300),
    ]
    for name, figure, target in figures:
        print(f"{name:<34}{figure:7.2f}   {'within' if figure <= target else 'MISSES'} {target}")
    return 0 if all(figure <= target for _, figure, target in figures) else 1


if __name__ == "__main__":
    sys.exit(main())
