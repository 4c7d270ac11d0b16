"""The figures that the benchmark reports, and their targets."""

from statistics import median
from typing import NamedTuple

from benchmarks.host.loads import Figures

Rounds = dict[str, list[Figures]]  # By the name of the load.

_SCALES = {"µs": 1e6, "ms": 1e3, "%": 100, "": 1}


class Row(NamedTuple):
    label: str
    load: str
    figure: str
    unit: str
    times_less: float | None = None  # The target, against release 0.1.0.
    limit: float | None = None


def _gateway(protocol: str, load: str) -> list[Row]:
    return [
        Row(f"Gateway, per token over {protocol} at batch 64", load, "gateway", "µs", 2.5),
        Row("  tokens in a message", load, "tokens_per_message", ""),
        Row("  the decoder's event loop, per token", load, "loop", "µs"),
    ]


def _idle(batch: int, load: str) -> list[Row]:
    return [
        Row(f"Device idle, decoding at batch {batch}", load, "idle", "%", limit=0.1),
        Row("  the device's time in a step", load, "busy", "ms"),
        Row("  the engine's CPU time in a step", load, "step", "ms"),
        Row("  the engine waited for a core", load, "starved", "%"),
        Row("  tokens that the clients kept up with", load, "delivered", "%"),
    ]


ITEMS = {
    "engine": [
        Row("Engine, per sequence in a step of 256", "http256", "engine", "µs", 8),
        Row("  the decoder's event loop, per token", "http256", "loop", "µs"),
        Row("  mean context", "http256", "context", ""),
        Row("  the stand-in's overhead in a step, left out", "http256", "overhead", "ms"),
    ],
    "prefill": [
        Row("Engine, in a step with prefill rows", "prefill", "step", "ms", 5),
        Row("  in the model's forward pass", "prefill", "forward", "ms"),
        Row("  launches in the forward pass", "prefill", "launches", ""),
        Row("  the decoder's event loop, per step", "prefill", "loop", "ms"),
        Row("  device idle", "prefill", "idle", "%"),
        Row("  rows", "prefill", "rows", ""),
        Row("  the stand-in's overhead, left out", "prefill", "overhead", "ms"),
    ],
    "gateway": [*_gateway("HTTP", "http64"), *_gateway("gRPC", "grpc64")],
    "embeddings": [
        Row("Embeddings, per MB", "embeddings", "both", "ms", 4),
        Row("  in the encoder", "embeddings", "encoder", "ms"),
        Row("  in the decoder", "embeddings", "decoder", "ms"),
        Row("  MB in a photo", "embeddings", "megabytes", ""),
        Row("  all of the encoder's process, per photo", "embeddings", "encoder_in_all", "ms"),
    ],
    "idle": [*_idle(64, "http64"), *_idle(256, "http256")],
}


def lines(rows: list[Row], ours: Rounds, theirs: Rounds | None) -> list[str]:
    """Figures are medians. A ratio is calculated for each round, and shown with its range."""
    table = [("", "This checkout", "The other" if theirs else "", "Ratio" if theirs else "", "")]
    for row in rows:
        new = [figures[row.figure] for figures in ours[row.load]]
        old = [figures[row.figure] for figures in theirs[row.load]] if theirs else []
        ratio = target = ""
        if row.limit:
            target = f"under {row.limit:.0%}: {_verdict(median(new) < row.limit)}"
        elif row.times_less:
            target = f"{row.times_less:g}x less"
        if old and row.times_less:
            ratios = [before / after for before, after in zip(old, new, strict=True)]
            ratio = f"{median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
            target += f": {_verdict(median(ratios) >= row.times_less)}"
        table.append((row.label, _shown(new, row.unit), _shown(old, row.unit), ratio, target))
    table[0] = (*table[0][:-1], "Target")
    return ["{:<48}{:>14}{:>12}{:>20}  {}".format(*cells).rstrip() for cells in table]


def _shown(values: list[float], unit: str) -> str:
    if not values:
        return ""
    value = median(values) * _SCALES[unit]
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit:<2}"


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"
