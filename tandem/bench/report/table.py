"""Formats a run's results as a text table."""

import textwrap
from collections.abc import Iterator

from tandem.batch.errors import printable
from tandem.bench.report.results import STAGES
from tandem_core.model.checkpoint import Json

_TIMES = {
    "ttft_s": "first token",
    "itl_s": "between tokens",
    "tpot_s": "per token",
    "e2el_s": "whole request",
}
_WIDTH = 100


def heading(results: Json) -> list[str]:
    target, settings = results["target"], results["settings"]
    rate, concurrency = settings["request_rate"], settings["max_concurrency"]
    pace = []
    if rate:
        pace.append(f"{rate:g} a second")
    if concurrency:
        pace.append(f"{concurrency} at a time")
    mix = " + ".join(f"{count:,} {kind}" for kind, count in results["planned"].items())
    return [
        printable(f"{target['model']} at {target['address']}"),
        f"Requests: {mix}, {', '.join(pace) or 'all at once'}, "
        f"{'' if settings['ignore_eos'] else 'up to '}{settings['output_len']} tokens each, "
        f"--seed {settings['seed']}",
    ]


def table(results: Json) -> str:
    by_kind = results["times_by_kind"]
    blocks = [heading(results), list(_totals(results))]
    if len(by_kind) > 1:  # No stages here, because a mean over text and video describes neither.
        blocks.append(list(_times("all", results["times"] | {"stages": None})))
    blocks += [list(_times(kind, times)) for kind, times in by_kind.items()]
    blocks.append([_wrapped(note, "- ") for note in results["notes"]])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _totals(results: Json) -> Iterator[str]:
    tokens, rates = results["tokens"], results["per_second"]
    yield (
        f"Completed      {results['completed']:,} in {results['duration_s']:,.2f} s, "
        f"{_rounded(rates['requests'])} a second"
    )
    yield f"Failed         {results['failed']:,}"
    for failure in results["failures"]:
        yield _wrapped(failure["example"], f"  {failure['count']:,} x {failure['cause']}: ", 4)
    if not results["completed"]:
        return
    if tokens["prompt"] is None:
        yield "Prompt tokens  not reported"
    else:
        cached = "" if tokens["cached"] is None else f" ({tokens['cached']:,} cached)"
        rate = _rounded(rates["prompt_tokens"])
        yield f"Prompt tokens  {tokens['prompt']:,}{cached}, {rate} a second"
    yield f"Output tokens  {tokens['output']:,}, {_rounded(rates['output_tokens'])} a second"


def _times(title: str, times: Json) -> Iterator[str]:
    columns = [name for name in times["e2el_s"] if name != "count"]

    def in_ms(statistics: Json | None) -> list[str]:
        return [_rounded(1000 * statistics[name]) if statistics else "-" for name in columns]

    yield _row(f"{title} ({times['e2el_s']['count']:,}), ms", columns)
    for key, label in _TIMES.items():
        yield _row(label, in_ms(times[key]))
    for key, statistics in (times["stages"] or {}).items():
        if statistics["max"]:
            yield _row(f"  {STAGES[key]}", in_ms(statistics))


def _row(label: str, cells: list[str]) -> str:
    return f"{label:<24}" + "".join(f" {cell:>9}" for cell in cells)


def _rounded(value: float) -> str:
    """About three digits."""
    if value >= 100:
        return f"{value:,.0f}"
    if value >= 10:
        return f"{value:.1f}"
    return f"{value:.2f}" if value >= 0.1 or value == 0 else f"{value:.3f}"


def _wrapped(text: str, start: str, indent: int = 2) -> str:
    return textwrap.fill(
        start + text, _WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False
    )
