"""Measures memory over a job of distinct small images, on a tiny random model.

    python -m benchmarks.batch_memory [--images N]

The caches are small, so they fill early. Exits with 1 if memory keeps growing after that.
"""

import argparse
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

SMALL_CACHES = {"kv_cache_gb": 0.004, "embedding_cache_gb": 0.002, "spool_gb": 0.064}
PROCESSES = ("batch", "gateway", "encoder", "decoder")
PARTS = 10
MAX_GROWTH = 1.05


def resident_mb() -> Counter[str]:
    sizes: Counter[str] = Counter()
    for process in psutil.Process().children(recursive=True):
        name = next((name for name in PROCESSES if name in process.cmdline()), "workers")
        sizes[name] += round(process.memory_info().rss / 1e6)
    return sizes


def watch(job: subprocess.Popen[bytes], output: Path, images: int) -> list[Counter[str]]:
    """Samples memory at 10%, 20%, ... 90% of the results. At 100% the job has exited."""
    samples, lines = [], 0
    with output.open("rb") as results:
        for part in range(1, PARTS):
            while lines < part * images / PARTS:
                assert job.poll() is None, "the job ended early"
                time.sleep(0.02)
                lines += results.read().count(b"\n")
            samples.append(resident_mb())
            print(f"{lines:7,} results:", *(f"{n} {mb} MB " for n, mb in samples[-1].items()))
    return samples


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=10_000)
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

    growth = {name: size / samples[PARTS // 2 - 1][name] for name, size in samples[-1].items()}
    for name, ratio in growth.items():
        verdict = "within" if ratio <= MAX_GROWTH else "MISSES"
        print(f"{name + ', at 90% / at 50%':<28}{ratio:6.3f}   {verdict} {MAX_GROWTH}")
    return 0 if job.returncode == 0 and max(growth.values()) <= MAX_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
