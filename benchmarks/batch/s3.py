"""Compares a job's speed with its media on an S3 server and on the local disk.

    python -m benchmarks.batch.s3 [--rows N] [--tiny]

It needs SeaweedFS's `weed`, which runs on this machine and shares its cores. The whole command is
timed, on a Parquet manifest. Exits with 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pyarrow
from pyarrow import parquet

from benchmarks.batch.scale import peak_mb
from tandem import launch
from tandem_core.model.checkpoint import DEFAULT_MODEL
from tests.support.messages import clip
from tests.support.models import tiny_model
from tests.support.servers.stores import SeaweedFs

ORDER = ("local", "s3", "s3", "local")  # A drift in the machine's speed then cancels out.
TARGET, MAX_MB = 0.9, 300


def padded_clip(seed: int, size: int) -> bytes:
    """Each clip differs, so that no cache helps. MP4 readers skip a `free` box."""
    return clip(seed) + (8 + size).to_bytes(4) + b"free" + os.urandom(size)


def timed_job(manifest: Path, address: str, environment: dict[str, str]) -> tuple[float, float]:
    """Returns the seconds, and the peak memory in MB."""
    command = [sys.executable, "-m", "tandem", "batch", str(manifest), f"--server={address}"]
    command += [f"--output={manifest.with_suffix('.jsonl')}", "--prompt=What happens?"]
    command += ["--num-frames=2", "--max-tokens=8"]
    started, peak = time.perf_counter(), 0.0
    with subprocess.Popen(command, env=os.environ | environment) as job:
        while job.poll() is None:
            with suppress(IndexError):  # It has just exited.
                peak = peak_mb(job.pid)
            time.sleep(0.05)
    assert job.returncode == 0
    return time.perf_counter() - started, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--megabytes", type=float, default=5, help="added to each clip")
    parser.add_argument("--tiny", action="store_true", help="use a model that takes almost no time")
    args = parser.parse_args()
    seconds, peaks = dict.fromkeys(ORDER, 0.0), dict.fromkeys(ORDER, 0.0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in ("model", "store"):
            (folder / name).mkdir()
        model = tiny_model.write(folder / "model") if args.tiny else DEFAULT_MODEL
        with SeaweedFs(folder / "store") as store, launch(model) as client:
            client.ask("Warm up.", clip(), num_frames=2, max_tokens=2)
            for run, place in enumerate(ORDER):
                seeds = range(1 + run * args.rows, 1 + (run + 1) * args.rows)
                clips = {f"{n}.mp4": padded_clip(n, int(args.megabytes * 1e6)) for n in seeds}
                if place == "s3":
                    paths = store.put(clips)
                else:
                    paths = list(clips)
                    for name, data in clips.items():
                        (folder / name).write_bytes(data)
                manifest = folder / f"{run}.parquet"
                parquet.write_table(pyarrow.table({"path": paths}), manifest)
                took_s, peak = timed_job(manifest, client.address, store.environment)
                print(f"{place}: {took_s:.1f} s, {peak:.0f} MB")
                seconds[place] += took_s
                peaks[place] = max(peaks[place], peak)
    ratio, peak = seconds["local"] / seconds["s3"], peaks["s3"]
    print(
        f"S3 / local speed: {ratio:.2f}, which {'meets' if ratio >= TARGET else 'MISSES'} {TARGET}"
    )
    print(f"Peak memory: {peak:.0f} MB, which {'meets' if peak < MAX_MB else 'MISSES'} {MAX_MB}")
    return 0 if ratio >= TARGET and peak < MAX_MB else 1


if __name__ == "__main__":
    sys.exit(main())
