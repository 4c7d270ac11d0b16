"""Compares the formats' speed and memory, on Qwen2-VL-2B's decoder with random weights.

It writes up to 3 GB at a time to the temporary folder. All servers run at once, in 12 GB, and are
measured in turn. Then it measures the memory for a video, in AWQ and with the model's own tower.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText

from benchmarks.common.chats import ask, story_request, user
from benchmarks.common.machine import machine
from benchmarks.common.served import Served, serving
from tandem_compute.loading.formats.base import Expected
from tandem_compute.loading.formats.registry import formats_of
from tandem_core.model.checkpoint import Checkpoint
from tests.support.media.drawing import film
from tests.support.messages import scene, video
from tests.support.models import tiny
from tests.support.models.formats import GPTQ, INT4, compressed

DECODER = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32_768,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
}
TOWER = {"depth": 32, "embed_dim": 1280, "mlp_ratio": 4, "num_heads": 16}
# Each format's quantization_config, and the format that it is compared with.
FORMATS = {
    "bfloat16": (None, "bfloat16"),
    "FP8": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "bfloat16"),
    "AWQ": ({"quant_method": "awq", "bits": 4, "group_size": 128}, "bfloat16"),
    "W4A16": (compressed(INT4 | {"group_size": 128}), "AWQ"),
    "GPTQ": (GPTQ | {"group_size": 128}, "AWQ"),
}
DECODED_TOKENS = 32
FRAMES, FRAME_SIZE = 30, (420, 280)  # 150 embedding rows for each pair of frames.
_POOL = torch.randn(1_000_003, generator=torch.manual_seed(0))


def repeated(pool: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Repeats one pool of random values, which is much faster than drawing them all."""
    count = torch.Size(shape).numel()
    return pool.repeat(count // len(pool) + 1)[:count].view(shape)


def random_part(expected: Expected, scale: float) -> torch.Tensor:
    """One of the tensors of a quantised layer."""
    if expected.dtype == torch.int32:
        return repeated(torch.randint(-(2**31), 2**31, _POOL.shape).int(), expected.shape)
    if expected.dtype:
        return repeated((_POOL * 80).to(expected.dtype), expected.shape)
    return torch.full(expected.shape, scale).half()


def write(folder: Path, settings: dict[str, Any] | None, tower: dict[str, int]) -> None:
    recipe = tiny.qwen.qwen2_vl(DECODER, tower)
    files = recipe.files | {
        "config.json": recipe.published_config | {"quantization_config": settings}
    }
    files["preprocessor_config.json"]["max_pixels"] = 12_845_056
    tiny.write_files(folder, files)
    stored_as = next(formats_of(Checkpoint(folder)))
    scale = 0.0002 if stored_as.scheme.layout == "fp8" else 0.003
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(recipe.twin_config)
    tensors, noise = {}, (_POOL * 0.02).bfloat16()
    for name, empty in recipe.as_published(tiny.weights.stored(model)).items():
        if empty.dim() == 1:
            mean = 1 if name.endswith("weight") else 0  # A norm's weight, or a bias.
            tensors[name] = repeated(noise, empty.shape) + mean
        elif settings and name.startswith("model.layers."):
            for suffix, expected in stored_as.tensors(*empty.shape).items():
                if not expected.is_optional:
                    tensors[name.removesuffix("weight") + suffix] = random_part(expected, scale)
        else:
            tensors[name] = repeated(noise, empty.shape)
    save_file(tensors, folder / "model.safetensors")


@contextmanager
def serving_format(name: str, tower: dict[str, int]) -> Iterator[Served]:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), FORMATS[name][0], tower)
        with serving(folder, "--log-level=warning") as server:
            Path(folder, "model.safetensors").unlink()
            yield server


def speeds(server: Served) -> tuple[float, float]:
    """Tokens a second, of the answer and of the prompt."""
    reply = ask(server.url, [user(" ".join(story_request() for _ in range(3)))], DECODED_TOKENS)
    decoding_s = reply.total_s - reply.first_token_s
    return (DECODED_TOKENS - 1) / decoding_s, reply.prompt_tokens / reply.first_token_s


def compare(rounds: int) -> None:
    with ExitStack() as stack:
        servers = {name: stack.enter_context(serving_format(name, {})) for name in FORMATS}
        runs = [{name: speeds(each) for name, each in servers.items()} for _ in range(rounds)]
        peaks = {name: server.peak_gigabytes()["decoder"] for name, server in servers.items()}
    print("| Format | Against | Answer, tokens/s | Prompt, tokens/s | Decoder's peak memory |")
    for name, (_, other) in FORMATS.items():
        cells = [name, other]
        for kind in range(2):
            speed = statistics.median(run[name][kind] for run in runs)
            ratios = [run[name][kind] / run[other][kind] for run in runs]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            cells.append(f"{speed:.1f}, {statistics.median(ratios):.2f}x ({spread})")
        cells.append(f"{peaks[name]:.2f} GB, {peaks[name] / peaks[other]:.2f}x")
        print(f"| {' | '.join(cells)} |")


def measure_video() -> None:
    with serving_format("AWQ", TOWER) as server:
        clip = film([scene(frame, FRAME_SIZE) for frame in range(FRAMES)])
        message = user("Describe the video.", video(clip, num_frames=FRAMES))
        reply = ask(server.url, [message], DECODED_TOKENS)
        peaks = server.peak_gigabytes()
        print(
            f"{FRAMES} frames, {reply.prompt_tokens} prompt tokens: the first token after "
            f"{reply.first_token_s:.0f} s. Peak resident GB, loading included: encoder "
            f"{peaks['encoder']:.2f} + decoder {peaks['decoder']:.2f} = "
            f"{peaks['encoder'] + peaks['decoder']:.2f}; media workers {peaks['media workers']:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-video", action="store_true")
    given = parser.parse_args()
    print(machine())
    compare(given.rounds)
    if not given.no_video:
        measure_video()


if __name__ == "__main__":
    main()
