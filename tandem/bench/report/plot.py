"""Plots a run's results. Only this file needs matplotlib."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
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
    # The panels are R for requests, F for first token, B for between tokens and S for stages.
    axes = figure.subplot_mosaic("RRR;FBS" if has_stages else "RR;FB", height_ratios=[3, 2])
    _timeline(axes["R"], results)
    _distribution(axes["F"], "First token", results, lambda request: [request["ttft_s"]])
    _distribution(axes["B"], "Between tokens", results, lambda request: request["itl_s"])
    if has_stages:
        _stages(axes["S"], results["times_by_kind"])
    for each in axes.values():
        each.spines[["top", "right"]].set_visible(False)
    totals = (
        f"{results['completed']:,} completed, {results['failed']:,} failed, "
        f"{results['per_second']['output_tokens']:,.1f} output tokens a second"
    )
    figure.suptitle("\n".join([*heading(results), totals]), fontsize=11, parse_math=False)
    with warnings.catch_warnings(action="ignore"):  # The font may lack letters of the model's name.
        figure.savefig(path)


def _timeline(axes: Axes, results: Json) -> None:
    requests = results["requests"]
    kinds = np.array(["failed" if "error" in each else each["kind"] for each in requests])
    starts = np.array([each["start_s"] for each in requests])
    waits = np.array([each.get("ttft_s") or 0 for each in requests])
    totals = np.array([each["e2el_s"] for each in requests])
    legend = []
    for kind, colour in _COLOURS.items():
        [chosen] = np.nonzero(kinds == kind)
        if not chosen.size:
            continue
        rows, start, wait, total = chosen + 1, starts[chosen], waits[chosen], totals[chosen]
        # With hundreds of bars, snapping to pixels would hide some of them.
        axes.barh(rows, wait, left=start, color=colour, alpha=_WAITING_ALPHA, snap=False)
        axes.barh(rows, total - wait, left=start + wait, color=colour, snap=False)
        if kind == "failed":  # A quick failure's bar is too short to see, so it gets a marker.
            axes.scatter(start + total, rows, s=16, color=colour, marker="x")
        legend.append(Patch(color=colour, label=kind))
    axes.set(title="Requests, pale until the first token", xlabel="seconds", ylabel="request")
    axes.set(xlim=(0, 1.01 * results["duration_s"]), ylim=(len(kinds) + 0.6, 0.4))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(handles=legend, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _distribution(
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
