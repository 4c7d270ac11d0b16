"""Measures memory over a job of distinct small images, on a tiny random model.

    python -m benchmarks.batch.memory [--images N]

The caches in memory are small, so they fill early. Exits with 1 if memory keeps growing after that.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tandem import launch
from tests.support.messages import scene
from tests.support.models import tiny_model

SMALL_CACHES = {"kv_cache_gb": 0.004, "embedding_cache_gb": 0.002}
PROCESSES = ("batch", "gateway", "encoder", "decoder")
PARTS = 20
MAX_MB_PER_1000 = 1


def resident_bytes() -> Counter[str]:
    sizes: Counter[str] = Counter()
    for process in psutil.Process().children(recursive=True):
        name = next((name for name in PROCESSES if name in process.cmdline()), "workers")
        sizes[name] += process.memory_info().rss
    return sizes


def watch(job: subprocess.Popen[bytes], output: Path, images: int) -> list[Counter[str]]:
    """Samples memory at 5%, 10%, ... 95% of the results. At 100% the job has exited."""
    samples, lines = [], 0
    with output.open("rb") as results:
        for part in range(1, PARTS):
            while lines < part * images / PARTS:
                assert job.poll() is None, "the job ended early"
                time.sleep(0.02)
                lines += results.read().count(b"\n")
            samples.append(resident_bytes())
            sizes = (f"{name} {size / 1e6:.1f} MB " for name, size in samples[-1].items())
            print(f"{lines:7,} results:", *sizes)
    return samples


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=6000)
    images = parser.parse_args().images
    with tempfile.TemporaryDirectory() as scratch:
        model, pictures, output = (Path(scratch, name) for name in ("model", "in", "out.jsonl"))
        model.mkdir()
        pictures.mkdir()
        output.touch()
        for number in range(images):
            scene(number, (64, 48)).save(pictures / f"{number}.png")
        with launch(tiny_model.write(model), **SMALL_CACHES) as client:
            command = [sys.executable, "-m", "tandem", "batch", str(pictures), f"--output={output}"]
            command += [f"--server={client.address}", "--prompt=What is it?"]
            with subprocess.Popen([*command, "--detail=low", "--max-tokens=2"]) as job:
                samples = watch(job, output, images)

    second_half = samples[PARTS // 2 - 1 :]
    thousands = [part * images / PARTS / 1000 for part in range(len(second_half))]
    growth = {}
    for name in samples[-1]:
        sizes_mb = [sample[name] / 1e6 for sample in second_half]
        growth[name] = statistics.linear_regression(thousands, sizes_mb).slope
        verdict = "within" if growth[name] <= MAX_MB_PER_1000 else "MISSES"
        print(f"{name:<8}{growth[name]:6.2f} MB for each 1,000 images, {verdict} {MAX_MB_PER_1000}")
    return 0 if job.returncode == 0 and max(growth.values()) <= MAX_MB_PER_1000 else 1


if __name__ == "__main__":
    sys.exit(main())
