"""Compares AWQ with bfloat16 for decode speed and memory, on Qwen2-VL-2B with random weights.

It writes 7 GB to the temporary folder. Both servers run at once, and are measured in turn.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText

from benchmarks.common.chats import ask, story_request, user
from benchmarks.common.machine import machine
from benchmarks.common.served import Served, serving
from tests.support.drawing import film
from tests.support.messages import scene, video
from tests.support.models import tiny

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
GROUP = 128
DECODED_TOKENS = 64
FRAMES, FRAME_SIZE = 30, (420, 280)  # 150 embedding rows for each pair of frames.
_POOL = torch.randn(1_000_003, generator=torch.manual_seed(0))


def noise(shape: torch.Size, deviation: float) -> torch.Tensor:
    """Repeats one pool of random values, which is much faster than drawing them all."""
    count = shape.numel()
    return (_POOL * deviation).half().repeat(count // len(_POOL) + 1)[:count].view(shape)


def write(folder: Path, *, packed: bool) -> Path:
    recipe = tiny.qwen.qwen2_vl(DECODER, TOWER)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(recipe.twin_config)
    tensors = {}
    for name, empty in recipe.as_published(tiny.weights.stored(model)).items():
        if empty.dim() == 1:
            mean = 1 if name.endswith("weight") else 0  # A norm's weight, or a bias.
            tensors[name] = noise(empty.shape, 0.02) + mean
        elif packed and name.startswith("model.layers."):
            (outputs, inputs), stem = empty.shape, name.removesuffix("weight")
            for part, rows in (("qweight", inputs), ("qzeros", inputs // GROUP)):
                tensors[stem + part] = torch.randint(-(2**31), 2**31, (rows, outputs // 8)).int()
            tensors[f"{stem}scales"] = torch.full((inputs // GROUP, outputs), 0.003).half()
        else:
            tensors[name] = noise(empty.shape, 0.02)
    config = dict(recipe.published_config)
    if packed:
        config["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": GROUP}
    files = recipe.files | {"config.json": config}
    files["preprocessor_config.json"]["max_pixels"] = 12_845_056
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    save_file(tensors, folder / "model.safetensors")
    return folder


def tokens_a_second(server: Served) -> float:
    reply = ask(server.url, [user(story_request())], DECODED_TOKENS)
    return (DECODED_TOKENS - 1) / (reply.total_s - reply.first_token_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print(machine())
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(write(Path(folder, "awq"), packed=True)) as packed,
    ):
        with serving(write(Path(folder, "plain"), packed=False)) as plain:
            servers = packed, plain
            speeds = [[tokens_a_second(server) for server in servers] for _ in range(rounds)]
        ratios = [awq / bf16 for awq, bf16 in speeds]
        awq, bf16 = map(statistics.median, zip(*speeds, strict=True))
        print(
            f"Tokens a second: {awq:.1f} in AWQ and {bf16:.1f} in bfloat16, "
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )

        clip = film([scene(frame, FRAME_SIZE) for frame in range(FRAMES)])
        message = user("Describe the video.", video(clip, num_frames=FRAMES))
        reply = ask(packed.url, [message], DECODED_TOKENS)
        peaks = packed.peak_gigabytes()
        print(
            f"{FRAMES} frames, {reply.prompt_tokens} prompt tokens: the first token after "
            f"{reply.first_token_s:.0f} s. Peak resident GB, loading included: encoder "
            f"{peaks['encoder']:.2f} + decoder {peaks['decoder']:.2f} = "
            f"{peaks['encoder'] + peaks['decoder']:.2f}; media workers {peaks['media workers']:.2f}"
        )


if __name__ == "__main__":
    main()
