"""Measures the memory, descriptors and scratch disk of `tandem watch`, on a tiny random model.

    python -m benchmarks.watch.memory [--minutes 60]

It needs MediaMTX, which restarts every few minutes. One camera moves, one is still, and one is
dead. The webhook is down. Exits with 1 if anything keeps growing after the first third of the run.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import grpc
import psutil

from tandem import launch
from tandem_core.v1.gateway_pb2_grpc import GatewayStub
from tests.support.media.drawing import film
from tests.support.messages import clip, scene
from tests.support.models import tiny_model
from tests.support.servers.cameras import MediaMtx
from tests.tandem.batch.gateway_proxy import GatewayProxy
from tests.tandem.watch.watching import ALERT, script_alerts, webhook

SMALL_CACHES = {"kv_cache_gb": 0.004, "embedding_cache_gb": 0.002}
SAMPLE_S = 2
PARTS = 12
# From the second third of the run to the last third.
MAX_GROWTH = {"watch MB": 2, "children MB": 5, "descriptors": 2, "threads": 2, "scratch MB": 1}


def sample(watch: psutil.Process, scratch: Path) -> dict[str, float]:
    found = dict.fromkeys(MAX_GROWTH, 0.0)
    for process in (watch, *watch.children(recursive=True)):
        with suppress(psutil.Error):
            found["watch MB" if process is watch else "children MB"] += (
                process.memory_info().rss / 1e6
            )
            found["descriptors"] += process.num_fds()
            found["threads"] += process.num_threads()
    for path in scratch.rglob("*"):
        with suppress(OSError):
            found["scratch MB"] += path.stat().st_size / 1e6
    return found


def medians(samples: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(each[name] for each in samples) for name in MAX_GROWTH}


def observe(
    watch: psutil.Process, rtsp: MediaMtx, scratch: Path, minutes: float
) -> list[dict[str, float]]:
    samples = []
    for part in range(1, PARTS + 1):
        recent, until = [], time.monotonic() + 60 * minutes / PARTS
        while time.monotonic() < until:
            time.sleep(SAMPLE_S)
            assert watch.status() != psutil.STATUS_ZOMBIE, "the command ended early"
            recent.append(sample(watch, scratch))
        shown = (f"{name} {value:.1f} " for name, value in medians(recent).items())
        print(f"{part * minutes / PARTS:5.1f} min:", *shown, flush=True)
        samples += recent
        if part % 4 == 2:
            rtsp.kill()
            rtsp.start()
    return samples


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=60)
    minutes = parser.parse_args().minutes
    with (
        tempfile.TemporaryDirectory() as folder,
        launch(tiny_model.write(Path(folder)), **SMALL_CACHES) as client,
        grpc.insecure_channel(client.address) as channel,
        GatewayProxy(GatewayStub(channel)) as proxy,
        MediaMtx(Path(folder)) as rtsp,
        webhook(status=503) as hook,
    ):
        script_alerts(proxy, cycle([0.9, 0.9, 0.1]).__next__)
        output = Path(folder, "out", "day.jsonl")
        moving = rtsp.publish("moving", clip(frames=70))
        still = rtsp.publish("still", film([scene(0, (96, 64))] * 20))
        command = [sys.executable, "-m", "tandem", "watch", moving, still, rtsp.url("dead")]
        command += [f"--output={output}", f"--server={proxy.address}", f"--webhook={hook.url}"]
        command += ["--window=2", "--prompt=What?", f"--alert={ALERT}", "--skip-still"]
        command += [f"--keep-clips={folder}/clips", "--max-tokens=2", "--num-frames=2"]
        with Path(folder, "log").open("w+") as log, subprocess.Popen(command, stderr=log) as job:
            try:
                scratch = output.with_name(".day.windows")
                samples = observe(psutil.Process(job.pid), rtsp, scratch, minutes)
            finally:
                job.terminate()
                job.wait()
                log.seek(0)
                print(*log.readlines()[-3:], sep="", end="")
        with output.open() as lines:
            kinds = Counter(json.loads(line).get("skipped", "answered") for line in lines)

    third = len(samples) // 3
    middle, last = medians(samples[third:-third]), medians(samples[-third:])
    growth = {name: last[name] - middle[name] for name in MAX_GROWTH}
    for name, most in MAX_GROWTH.items():
        verdict = "within" if growth[name] <= most else "MISSES"
        print(f"{name:<12}{last[name]:7.1f}, grew by {growth[name]:.1f}, {verdict} {most}")
    is_flat = all(growth[name] <= most for name, most in MAX_GROWTH.items())
    return 0 if is_flat and job.returncode == 0 and kinds["answered"] and kinds["still"] else 1


if __name__ == "__main__":
    sys.exit(main())
