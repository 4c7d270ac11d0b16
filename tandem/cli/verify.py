"""`tandem verify`: compares a server's answers with those of transformers."""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from tandem import flags
from tandem.cli.connect import SERVER, connected
from tandem.cli.media import rereadable
from tandem.process import lifecycle
from tandem_core.errors import ModelMismatch
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.runtime.flags import COUNT, Flag

_TIER_FLAGS = [
    flag
    for flag in flags.SERVING
    if flag not in (*flags.GATEWAY, flags.LOG_LEVEL, flags.QUANTIZATION)
]
_VERIFY_FLAGS = (
    Flag("max-tokens", COUNT, 16, "Tokens to compare in each answer."),
    Flag("num-frames", COUNT, 5, "Frames from each video."),
    Flag(
        "reference-device",
        click.Choice(["auto", "cpu", "cuda"]),
        "auto",
        "Where transformers runs. Auto is a GPU if there is one.",
    ),
)
_PRECISIONS = ("float32", "bfloat16", "float16")


@click.command()
@flags.model_argument
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@flags.taking(_VERIFY_FLAGS, SERVER, flags.CHECKPOINT, _TIER_FLAGS)
def verify(model: str, files: tuple[Path, ...], **settings: Any) -> None:
    """Check that MODEL, as served, answers as it does in transformers.

    FILES are images and videos to ask about. Without them, samples are generated.
    """
    from tandem.verify.cases import ask_all

    lifecycle.set_up_logging("tandem", "info")
    checkpoint = Checkpoint.from_settings({"model": model, **settings})
    settings |= checkpoint.as_settings()
    # With --server, the checkpoint's flags say what to compare the server with.
    tier_flags = _TIER_FLAGS if settings["server"] else [*flags.CHECKPOINT, *_TIER_FLAGS]
    device = _device(settings["reference_device"])
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tandem-")))
        paths = [stack.enter_context(rereadable(file)) for file in files]
        # The tiers stop before transformers loads the model, so only one copy is in memory.
        with connected(settings["model"], settings, tier_flags) as client:
            precision = _precision(checkpoint, client.describe().fingerprint)
            served = ask_all(client, paths, scratch, settings["max_tokens"], settings["num_frames"])
        if settings["kv_cache_dtype"] != "auto":
            precision += f" with a KV cache in {settings['kv_cache_dtype']}"
        from tandem.verify.comparison import compare_all

        if not compare_all(served, checkpoint, precision, settings["kernels"], device):
            sys.exit(1)


def _device(wanted: str) -> str:
    import torch

    if wanted == "cuda" and not torch.cuda.is_available():
        raise click.UsageError("--reference-device is cuda, but torch finds no GPU.")
    return "cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu"


def _precision(checkpoint: Checkpoint, fingerprint: str) -> str:
    """Finds the dtype that the server runs in, from its fingerprint."""
    from tandem_compute.loading.weights import Weights

    stored = Weights(checkpoint, "float32").stored
    for dtype in _PRECISIONS:
        if Weights(checkpoint, dtype, stored).fingerprint() == fingerprint:
            return dtype
    if Weights(checkpoint, "bfloat16", stored, "int8").fingerprint() == fingerprint:
        raise click.UsageError(
            "The server runs with --quantization int8, whose rounding cannot be told from a "
            "fault. Verify a server without it."
        )
    raise ModelMismatch(
        f"The server does not serve the model in {checkpoint.folder}: their fingerprints differ. "
        "Give the server's own MODEL, --revision, --adapter and --chat-template, and use the same "
        "version of Tandem on both sides."
    )
