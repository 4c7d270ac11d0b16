"""Starts `tandem serve` on a job's checkpoint, and makes prompts and media for it."""

import time
from collections.abc import Callable, Iterator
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

# For a server that shares the GPU with other jobs. By default it would take all free memory.
SMALL_CACHE = "--kv-cache-gb=1"
# transformers 5.17 rounds the seconds between Qwen's frames down, and starts the text after a video
# too early if the video has more time steps than columns. Neither matters for this short clip.
CLIP_SECONDS, CLIP_FRAMES = 2, 4

_CLIP_RATE = 10
_TIMEOUT_S = 900  # The job's deadline comes first, and prints every process's stacks.


@contextmanager
def served(run: Run, *flags: str, kills: int = 0) -> Iterator[tuple[Served, Client]]:
    """`kills` is how many tiers the caller will kill. Any other exit fails a check."""
    sizes = run.sizes
    kernels = "torch" if run.is_dry_run and run.job.dry_run_on_torch else "triton"
    defaults = [
        f"--device={run.device}",
        f"--kernels={kernels}",
        f"--max-model-len={sizes.max_model_len}",
        f"--max-num-batched-tokens={sizes.step_tokens}",
        f"--max-num-seqs={sizes.served_sequences}",
        f"--spool-dir={run.files}",
        f"--replica-timeout={_TIMEOUT_S}",
        f"--watchdog-timeout={_TIMEOUT_S}",
    ]
    if run.is_dry_run:
        defaults.append("--media-workers=1")
    with serving(run.checkpoint, *defaults, *flags) as server, Client(server.address) as client:
        yield server, client
    log = run.log_text().splitlines()
    ended = [line for line in log if line.endswith("Starting it again")]
    run.check("No tier ends by itself", len(ended) <= kills, " ".join(ended[kills:]))
    if not run.is_dry_run:  # The interpreter compiles nothing.
        late = [line.rpartition(": ")[2] for line in log if LATE_COMPILATION in line]
        run.check("No served step compiles a kernel", not late, ", ".join(late))


def decoder_state(replica: psutil.Process) -> decoder_pb2.DescribeDecoderResponse:
    with grpc.insecure_channel(address_of(replica)) as channel:
        describe = decoder_pb2_grpc.DecoderStub(channel).DescribeDecoder
        return describe(decoder_pb2.DescribeDecoderRequest())


def metrics_of(server: Served) -> dict[str, float]:
    """Each metric's value, summed over its labels."""
    text = httpx.get(f"{server.url}/metrics", timeout=None, trust_env=False).text
    totals: dict[str, float] = {}
    for sample in samples_in(text):
        totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


def wait_until(condition: Callable[[], object]) -> None:
    """It needs no timeout, because the job has a deadline."""
    while not condition():
        time.sleep(0.05)


def prompt_of(client: Client, tokens: int) -> str:
    """A text whose prompt has `tokens` tokens, or the fewest that the chat template allows."""
    # The checkpoints' tokenizers merge this character with no other.
    return "#" * max(1, tokens - client.tokenize("#").count + 1)


def draw_photo(run: Run, seed: int, size: tuple[int, int] | None = None) -> Path:
    file = run.files / f"photo-{seed}.jpg"
    _random_image(seed, size or run.sizes.photo).save(file)
    return file


def draw_clip(run: Run) -> Path:
    file = run.files / "clip.mp4"
    with av.open(file, "w") as container:
        width, height = run.sizes.clip
        stream = container.add_stream("mpeg4", _CLIP_RATE, width=width, height=height)
        for number in range(CLIP_SECONDS * _CLIP_RATE):
            frame = av.VideoFrame.from_image(_random_image(100 + number, run.sizes.clip))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


def _random_image(seed: int, size: tuple[int, int]) -> Image.Image:
    colours = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(tuple(size), Image.Resampling.BICUBIC)
