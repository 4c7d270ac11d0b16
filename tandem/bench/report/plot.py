"""A run's results as a picture. Only this file needs matplotlib."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tandem.bench.report.results import STAGES
from tandem.bench.report.table import heading
from tandem_core.model.checkpoint import Json

_COLOURS = {"text": "#0072b2", "image": "#e69f00", "video": "#009e73", "failed": "#c1272d"}
_WAITING_ALPHA = 0.3


def save(results: Json, path: Path) -> None:
    figure = Figure(figsize=(12, 8), dpi=110, layout="constrained")
    has_stages = bool(results["times"]["stages"])
    axes = figure.subplot_mosaic("RRR;FBS" if has_stages else "RR;FB", height_ratios=[3, 2])
    _timeline(axes["R"], results)
    _spread(axes["F"], "First token", results, lambda request: [request["ttft_s"]])
    _spread(axes["B"], "Between tokens", results, lambda request: request["itl_s"])
    if has_stages:
        _stages(axes["S"], results["times_by_kind"])
    for each in axes.values():
        each.spines[["top", "right"]].set_visible(False)
    totals = (
        f"{results['completed']:,} completed, {results['failed']:,} failed, "
        f"{results['per_second']['output_tokens']:,.1f} output tokens a second"
    )
    figure.suptitle("\n".join([*heading(results), totals]), fontsize=11, parse_math=False)
    with warnings.catch_warnings(action="ignore"):  # Of letters in a name that the font lacks.
        figure.savefig(path)


def _timeline(axes: Axes, results: Json) -> None:
    kinds = ["failed" if "error" in each else each["kind"] for each in results["requests"]]
    legend = []
    for kind, colour in _COLOURS.items():
        own = {row: each for row, each in enumerate(results["requests"]) if kinds[row] == kind}
        if not own:
            continue
        rows, starts = [row + 1 for row in own], [each["start_s"] for each in own.values()]
        waits = [each.get("ttft_s") or 0 for each in own.values()]
        firsts = [start + wait for start, wait in zip(starts, waits, strict=True)]
        rests = [each["e2el_s"] - wait for each, wait in zip(own.values(), waits, strict=True)]
        # Snapped to pixels, some bars would vanish among hundreds.
        axes.barh(rows, waits, left=starts, color=colour, alpha=_WAITING_ALPHA, snap=False)
        axes.barh(rows, rests, left=firsts, color=colour, snap=False)
        if kind == "failed":  # A refusal is too quick to have a width.
            ends = [start + rest for start, rest in zip(starts, rests, strict=True)]
            axes.scatter(ends, rows, s=16, color=colour, marker="x")
        legend.append(Patch(color=colour, label=kind))
    axes.set(title="Requests, pale until the first token", xlabel="seconds", ylabel="request")
    axes.set(xlim=(0, 1.01 * results["duration_s"]), ylim=(len(kinds) + 0.6, 0.4))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(handles=legend, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _spread(
    axes: Axes, title: str, results: Json, values_of: Callable[[Json], Iterable[float | None]]
) -> None:
    for kind in results["times_by_kind"]:
        own = (each for each in results["requests"] if each["kind"] == kind and "error" not in each)
        values = [1000 * value for each in own for value in values_of(each) if value is not None]
        if values:
            axes.ecdf(values, color=_COLOURS[kind])
    axes.set(title=title, xlabel="ms", ylabel="share at or under", ylim=(0, 1.02))
    axes.set_xlim(0, 1.03 * axes.get_xlim()[1])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)


def _stages(axes: Axes, by_kind: Json) -> None:
    height = 0.8 / len(by_kind)
    for place, (kind, times) in enumerate(by_kind.items()):
        rows = [row - 0.4 + (place + 0.5) * height for row in range(len(STAGES))]
        means = [1000 * times["stages"][stage]["mean"] for stage in STAGES]
        axes.barh(rows, means, height, color=_COLOURS[kind])
    axes.set_yticks(range(len(STAGES)), list(STAGES.values()))
    axes.set(title="Stages, which can overlap", xlabel="mean ms")
    axes.invert_yaxis()
