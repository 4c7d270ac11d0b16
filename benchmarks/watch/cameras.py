"""Measures the delay of `tandem watch`, and how many copies of a camera this machine keeps up with.

    python -m benchmarks.watch.cameras --recording room.mp4 [--model M] [-- WATCH_FLAGS]

It needs MediaMTX and a quiet machine. One camera plays the H.264 recording once in each mode. The
machine's busy time then gives the number of cameras, and that many real copies confirm the best
mode. Exits with 1 if skipping and reuse give under 4 times as many, or the copies fall behind.
"""

import argparse
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import av
import psutil

from benchmarks.common.machine import machine
from benchmarks.common.served import Served, serving
from tandem import Client, Media
from tandem.flags import MODEL
from tests.support.servers.cameras import MediaMtx

QUESTIONS = ("--prompt=What happens?", "--alert=person=Is there a person?")
MODES = {
    "plain": (),
    "reuse": ("--reuse-still",),
    "skip": ("--skip-still",),
    "both": ("--skip-still", "--reuse-still"),
}
GOAL = 4
MAX_DELAY_WINDOWS = 3


@dataclass
class Result:
    kinds: Counter[str]
    delays_s: list[float]  # From the end of each answered window to its line.
    busy_share: float  # Of all cores, while the recording plays.

    def __str__(self) -> str:
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.kinds.most_common())
        delays_s = self.delays_s or [float("nan")]
        return (
            f"{kinds}; delay {statistics.median(delays_s):.1f} s median, {max(delays_s):.1f} s at "
            f"most; cores {self.busy_share:.1%} busy"
        )


def copy_of(recording: Path, phase: float) -> bytes:
    """The same frames, begun at another keyframe, as independent cameras are not busy together.

    Each keyframe gains a random SEI message. So no clip has the digest of another, and no copy can
    be answered from a cache.
    """
    buffer = io.BytesIO()
    with av.open(recording) as source, av.open(buffer, "w", "mp4") as output:
        video = source.streams.video[0]
        if video.codec_context.name != "h264" or not video.duration:
            sys.exit("The recording must be H.264 in MP4.")
        stream = output.add_stream_from_template(video)
        packets = [packet for packet in source.demux(video) if packet.size]
        keyframes = [index for index, packet in enumerate(packets) if packet.is_keyframe]
        first = keyframes[int(phase * len(keyframes))]
        start = packets[first].pts or 0
        for index in (*range(first, len(packets)), *range(first)):
            old, shift = packets[index], (video.duration if index < first else 0) - start
            mark = b"\x06\x05\x20" + uuid.uuid4().hex.encode() + b"\x80"
            prefix = len(mark).to_bytes(4) + mark if old.is_keyframe else b""
            packet: av.Packet[av.VideoStream] = av.Packet(prefix + bytes(old))
            packet.pts, packet.dts = (old.pts or 0) + shift, (old.dts or 0) + shift
            packet.time_base, packet.duration = video.time_base, old.duration  # type: ignore[assignment]
            packet.is_keyframe, packet.stream = old.is_keyframe, stream
            output.mux(packet)
    return buffer.getvalue()


def busy_s() -> float:
    """The machine's CPU time, without that of the cameras: this process and MediaMTX."""
    times, this = psutil.cpu_times(), psutil.Process()
    cameras = [this, *(child for child in this.children() if child.name() == "mediamtx")]
    return float(times.user + times.nice + times.system) - sum(
        sum(process.cpu_times()[:2]) for process in cameras
    )


def watch(served: Served, recording: Path, copies: int, seconds: float, flags: list[str]) -> Result:
    videos = [copy_of(recording, index / copies) for index in range(copies)]
    with tempfile.TemporaryDirectory() as scratch, MediaMtx(Path(scratch)) as rtsp:
        urls = [rtsp.publish(f"copy{index}", video) for index, video in enumerate(videos)]
        output = Path(scratch, "day.jsonl")
        output.touch()
        command = [sys.executable, "-m", "tandem", "watch", *urls, *QUESTIONS, *flags]
        command += [f"--output={output}", f"--server={served.address}", f"--duration={seconds}"]
        kinds: Counter[str] = Counter()
        delays_s, text, before_s = [], b"", None
        with subprocess.Popen(command) as process, output.open("rb") as file:
            is_running = True
            while is_running:
                time.sleep(0.02)
                is_running = process.poll() is None
                if before_s is None and output.with_suffix(".job.json").exists():
                    before_s = busy_s()  # The command has started up.
                *whole, text = (text + file.read()).split(b"\n")
                for line in map(json.loads, whole):
                    kinds[line.get("skipped", "answered")] += 1
                    if "skipped" not in line:
                        ended_at = datetime.fromisoformat(line["end_time"]).timestamp()
                        delays_s.append(time.time() - ended_at)
        if process.returncode or before_s is None:
            sys.exit("tandem watch has failed.")
        cores = len(psutil.Process().cpu_affinity())
        return Result(kinds, delays_s, (busy_s() - before_s) / (seconds * cores))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recording", type=Path, required=True)
    parser.add_argument("--model", default=MODEL.default)
    parser.add_argument("--window", type=float, default=10)
    parser.add_argument("--seconds", type=float, help="By default, the recording's length.")
    parser.add_argument("--modes", nargs="*", choices=MODES, default=["plain", "both"])
    parser.add_argument("--copies", type=int, help="Confirm this many, and not the estimate.")
    parser.add_argument("watch_flags", nargs="*")
    given = parser.parse_args()
    with av.open(given.recording) as container:
        seconds = given.seconds or (container.duration or 0) / av.time_base
    flags = [f"--window={given.window}", *given.watch_flags]
    print(machine(), given.model, *flags)

    with serving(given.model, "--log-level=warning") as served:
        with Client(served.address) as client:  # The first request starts the media workers.
            client.ask("What?", Media(given.recording, num_frames=2), max_tokens=2)
        cameras = {}
        for mode in given.modes:
            result = watch(served, given.recording, 1, seconds, [*flags, *MODES[mode]])
            cameras[mode] = 1 / result.busy_share
            print(f"{mode}, 1 camera: {result}; room for {cameras[mode]:.2f} cameras", flush=True)
            if result.kinds["behind"]:
                cameras[mode] *= 1 - result.kinds["behind"] / result.kinds.total()
                print(f"{mode} is behind with one camera, so it has room for {cameras[mode]:.2f}")
        best = max(cameras, key=cameras.__getitem__, default="both")
        copies = given.copies or max(int(cameras[best]), 1)
        result = watch(served, given.recording, copies, seconds, [*flags, *MODES[best]])
    is_prompt = max(result.delays_s, default=0) <= MAX_DELAY_WINDOWS * given.window
    keeps_up = is_prompt and not result.kinds["behind"]
    print(f"{best}, {copies} cameras: {result}; {'keeps up' if keeps_up else 'FALLS BEHIND'}")
    if not {"plain", "both"} <= cameras.keys():
        return 0 if keeps_up else 1
    ratio = cameras["both"] / cameras["plain"]
    print(f"{ratio:.2f} times as many cameras, {'meets' if ratio >= GOAL else 'MISSES'} {GOAL}")
    return 0 if keeps_up and ratio >= GOAL else 1


if __name__ == "__main__":
    sys.exit(main())
