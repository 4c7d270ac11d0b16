"""`tandem serve` on a job's checkpoint, and what to ask it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import grpc
import httpx
import numpy as np
import psutil
from PIL import Image

from benchmarks.common.served import Served, address_of, serving
from benchmarks.gpu_report.job import Run
from tandem import Client
from tandem_compute.gpu import LATE_COMPILATION
from tandem_core.v1 import decoder_pb2, decoder_pb2_grpc
from tests.support.metrics import samples_in

# For a server that shares the GPU with other jobs. Left alone, it would take all free memory.
SMALL_CACHE = "--kv-cache-gb=1"
# transformers 5.17 rounds the seconds between Qwen's frames down, and starts the text after a video
# too early if the video has more time steps than columns. Neither matters for this short clip.
CLIP_SECONDS, CLIP_FRAMES = 2, 4

_CLIP_RATE = 10
_PATIENCE_S = 900  # The job's deadline comes first, and prints every process's stacks.


@contextmanager
def served(run: Run, *flags: str, kills: int = 0) -> Iterator[tuple[Served, Client]]:
    """`kills` is how many tiers the caller will kill. No other may end."""
    sizes = run.sizes
    kernels = "torch" if run.is_rehearsal and run.job.rehearses_on_torch else "triton"
    usual = [
        f"--device={run.device}",
        f"--kernels={kernels}",
        f"--max-model-len={sizes.max_model_len}",
        f"--max-num-batched-tokens={sizes.step_tokens}",
        f"--max-num-seqs={sizes.served_sequences}",
        f"--spool-dir={run.files}",
        f"--replica-timeout={_PATIENCE_S}",
        f"--watchdog-timeout={_PATIENCE_S}",
    ]
    if run.is_rehearsal:
        usual.append("--media-workers=1")
    with serving(run.checkpoint, *usual, *flags) as server, Client(server.address) as client:
        yield server, client
    log = run.log_text().splitlines()
    ended = [line for line in log if line.endswith("Starting it again")]
    run.check("No tier ends by itself", len(ended) <= kills, " ".join(ended[kills:]))
    if not run.is_rehearsal:  # The interpreter compiles nothing.
        late = [line.rpartition(": ")[2] for line in log if LATE_COMPILATION in line]
        run.check("No served step compiles a kernel", not late, ", ".join(late))


def decoder_state(replica: psutil.Process) -> decoder_pb2.DescribeDecoderResponse:
    with grpc.insecure_channel(address_of(replica)) as channel:
        describe = decoder_pb2_grpc.DecoderStub(channel).DescribeDecoder
        return describe(decoder_pb2.DescribeDecoderRequest())


def metrics_of(server: Served) -> dict[str, float]:
    """Each name's series, summed."""
    text = httpx.get(f"{server.url}/metrics", timeout=None, trust_env=False).text
    totals: dict[str, float] = {}
    for sample in samples_in(text):
        totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


def wait_until(condition) -> None:
    """The job's deadline ends a wait that would not end."""
    while not condition():
        time.sleep(0.05)


def prompt_of(client: Client, tokens: int) -> str:
    """A text whose prompt has so many tokens, or as few as the chat template allows."""
    # The checkpoints' tokenizers merge this character with no other.
    return "#" * max(1, tokens - client.tokenize("#").count + 1)


def draw_photo(run: Run, seed: int, size: tuple[int, int] | None = None) -> Path:
    file = run.files / f"photo-{seed}.jpg"
    _blotches(seed, size or run.sizes.photo).save(file)
    return file


def draw_clip(run: Run) -> Path:
    file = run.files / "clip.mp4"
    with av.open(file, "w") as container:
        width, height = run.sizes.clip
        stream = container.add_stream("mpeg4", _CLIP_RATE, width=width, height=height)
        for number in range(CLIP_SECONDS * _CLIP_RATE):
            frame = av.VideoFrame.from_image(_blotches(100 + number, run.sizes.clip))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


def _blotches(seed: int, size: tuple[int, int]) -> Image.Image:
    colours = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(tuple(size), Image.Resampling.BICUBIC)
