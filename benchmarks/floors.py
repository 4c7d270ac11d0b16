"""Computes floors: lower bounds on the time that SmolVLM's work takes on this machine.

Tiles and prompt tokens cost their FLOPs, at the best measured matmul rate. A decode step costs one
read of the 16-bit weights, or its FLOPs if those take longer. Everything else counts as free,
including the decoder's attention.

There are two floors, both for 16-bit weights. One uses the fastest library matmul. The other uses
Tandem's own kernel, which may be faster.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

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
    own_flops_a_second: float
    own_kernel: str

    def __str__(self) -> str:
        return (
            f"{self.bytes_a_second / 1e9:.1f} GB/s ({self.read_by}), "
            f"{self.flops_a_second / 1e9:.0f} GFLOP/s ({self.multiplied_by}), "
            f"{self.own_flops_a_second / 1e9:.0f} ({self.own_kernel})"
        )


class Floor(NamedTuple):
    libraries_s: float
    own_kernel_s: float


class Floors:
    def __init__(self, model: Path) -> None:
        self.costs = Costs.of(model)
        keep_freed_memory()  # So that page faults do not count as matmul time.
        self.meters = rates.meters(self.costs.tower_shapes)

    def measure(self) -> Rates:
        return Rates(*(value for meter in self.meters for value in meter.best()))

    def seconds(self, work: Work, measured: Rates) -> Floor:
        costs = self.costs
        flops = work.tiles * costs.tile_flops + work.prompt_tokens * costs.prompt_token_flops
        read_s = 2 * costs.step_weights / measured.bytes_a_second
        step_flops = 2 * costs.step_weights * work.batch

        def at(rate: float) -> float:
            prompt_s = max(flops / rate, read_s) if flops else 0
            return prompt_s + work.steps * max(read_s, step_flops / rate)

        return Floor(at(measured.flops_a_second), at(measured.own_flops_a_second))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    floors = Floors(Checkpoint.find(parser.parse_args().model).folder)
    costs, measured = floors.costs, floors.measure()
    print(machine())
    for unit, meter in zip(("GB/s", "GFLOP/s", "GFLOP/s"), floors.meters, strict=True):
        for name, rate in meter.first_rates.items():
            print(f"{name:44}{rate / 1e9:8.1f} {unit}")
    print(f"\nThe best, measured again: {measured}")
    print(
        f"A tile is {costs.tile_flops / 1e9:.0f} GFLOP, a prompt token "
        f"{costs.prompt_token_flops / 1e9:.2f} GFLOP, and a step reads "
        f"{2 * costs.step_weights / 1e6:.0f} MB.\n"
    )
    examples = {
        "A tile": Work(tiles=1),
        "A decoding step": Work(steps=1),
        "Photo (13 tiles, 876 tokens), first token": Work(13, 876),
        "4 such photos at once, 64 tokens each": Work(4 * 13, 4 * 876, 64, 4),
        "Text, 128 tokens": Work(steps=128),
        "8 such texts at once": Work(steps=128, batch=8),
    }
    print(f"{'Floors in seconds, by the product of':44}{'libraries':>10}{'Tandem':>10}")
    for title, work in examples.items():
        floor = floors.seconds(work, measured)
        print(f"{title:44}{floor.libraries_s:10.3f}{floor.own_kernel_s:10.3f}")


if __name__ == "__main__":
    main()
