"""Computes floors: lower bounds on the time that SmolVLM's work takes on this machine.

Tiles and prompt tokens cost their FLOPs, at the rate of the fastest matmul with 16-bit weights,
whether a library's or Tandem's own. A decode step costs one read of the weights in 12 bits, as
Tandem stores them, or its FLOPs if those take longer. Everything else counts as free, including the
decoder's attention.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from transformers import AutoConfig

from benchmarks.common import rates
from benchmarks.common.machine import machine
from tandem_compute.cpu import keep_freed_memory
from tandem_core.model.checkpoint import DEFAULT_MODEL, Checkpoint


@dataclass(frozen=True)
class Costs:
    tower_shapes: list[rates.Shape]  # The matmuls of one layer, for one tile.
    tile_flops: int
    tile_tokens: int
    prompt_token_flops: int
    step_weights: int

    @classmethod
    def of(cls, model: Path) -> Self:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        if config.model_type != "smolvlm":
            raise SystemExit(f"The floors are worked out for SmolVLM, not {config.model_type}.")
        tower, text = config.vision_config, config.text_config
        patches = (tower.image_size // tower.patch_size) ** 2
        width, hidden = tower.hidden_size, tower.intermediate_size
        layer = [(width, 3 * width), (width, width), (width, hidden), (hidden, width)]
        layer_weights = sum(inputs * outputs for inputs, outputs in layer)
        attention = 2 * patches * width
        embedding_and_connector = 3 * tower.patch_size**2 * width + width * text.hidden_size
        patch_products = (
            tower.num_hidden_layers * (layer_weights + attention) + embedding_and_connector
        )

        heads = 2 * (text.num_attention_heads + text.num_key_value_heads)
        decoder_layer = text.hidden_size * (heads * text.head_dim + 3 * text.intermediate_size)
        decoder_weights = text.num_hidden_layers * decoder_layer
        return cls(
            tower_shapes=[(patches, *shape) for shape in layer],
            tile_flops=2 * patches * patch_products,
            tile_tokens=patches // config.scale_factor**2,
            prompt_token_flops=2 * decoder_weights,
            step_weights=decoder_weights + text.hidden_size * text.vocab_size,
        )


@dataclass(frozen=True)
class Work:
    """The minimum work in a workload."""

    tiles: int = 0
    prompt_tokens: int = 0
    steps: int = 0
    batch: int = 1


@dataclass(frozen=True)
class Rates:
    bytes_a_second: float
    read_by: str
    flops_a_second: float
    multiplied_by: str

    def __str__(self) -> str:
        return (
            f"{self.bytes_a_second / 1e9:.1f} GB/s ({self.read_by}), "
            f"{self.flops_a_second / 1e9:.0f} GFLOP/s ({self.multiplied_by})"
        )


class Floors:
    def __init__(self, model: Path) -> None:
        self.costs = Costs.of(model)
        keep_freed_memory()  # So that page faults do not count as matmul time.
        self.meters = rates.meters(self.costs.tower_shapes)

    def measure(self) -> Rates:
        return Rates(*(value for meter in self.meters for value in meter.best()))

    def seconds(self, work: Work, measured: Rates) -> float:
        costs = self.costs
        flops = work.tiles * costs.tile_flops + work.prompt_tokens * costs.prompt_token_flops
        read_s = rates.WEIGHT_BYTES * costs.step_weights / measured.bytes_a_second
        step_s = max(read_s, 2 * costs.step_weights * work.batch / measured.flops_a_second)
        prompt_s = max(flops / measured.flops_a_second, read_s) if flops else 0
        return prompt_s + work.steps * step_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    floors = Floors(Checkpoint.find(parser.parse_args().model).folder)
    costs, measured = floors.costs, floors.measure()
    print(machine())
    for unit, meter in zip(("GB/s", "GFLOP/s"), floors.meters, strict=True):
        for name, rate in meter.first_rates.items():
            print(f"{name:44}{rate / 1e9:8.1f} {unit}")
    print(f"\nThe best, measured again: {measured}")
    print(
        f"A tile is {costs.tile_flops / 1e9:.0f} GFLOP, a prompt token "
        f"{costs.prompt_token_flops / 1e9:.2f} GFLOP, and a step reads "
        f"{rates.WEIGHT_BYTES * costs.step_weights / 1e6:.0f} MB.\n"
    )
    examples = {
        "A tile": Work(tiles=1),
        "A decoding step": Work(steps=1),
        "Photo (13 tiles, 876 tokens), first token": Work(13, 876),
        "4 such photos at once, 64 tokens each": Work(4 * 13, 4 * 876, 64, 4),
        "Text, 128 tokens": Work(steps=128),
        "8 such texts at once": Work(steps=128, batch=8),
    }
    for title, work in examples.items():
        print(f"{title:44}{floors.seconds(work, measured):8.3f} s")


if __name__ == "__main__":
    main()
