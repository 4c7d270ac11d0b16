"""Compares a served answer with the reference's logprobs, and formats the results."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import av
from torch import Tensor

from tandem.client.results import Logprob, MediaReport
from tandem.verify import media
from tandem.verify.bounds import Bound
from tandem.verify.cases import ServedCase
from tandem.verify.processors import Part, Turn
from tandem.verify.reference import Reference
from tandem_core.errors import StartupError


@dataclass(frozen=True, slots=True)
class Outcome:
    served: ServedCase
    first_difference: str | None
    # These two are None if the prompts differ.
    same_tokens: int | None = None
    largest_gap: float | None = None


def compare(served: ServedCase, reference: Reference, bound: Bound) -> Outcome:
    inputs = reference.inputs(_turns(served), served.prompt_ids)
    expected_ids = inputs["input_ids"][0].tolist()
    for index, (ours, theirs) in enumerate(zip_longest(served.prompt_ids, expected_ids)):
        if ours != theirs:
            return Outcome(
                served,
                f"prompt token {index} is {ours} of {len(served.prompt_ids)} served, and {theirs} "
                f"of {len(expected_ids)} in transformers",
            )
    tokens = [step.token_id for step in served.answer]
    steps = list(zip(served.answer, reference.logprobs(inputs, tokens), strict=True))
    differences = []
    for index, (step, expected) in enumerate(steps):
        if difference := _difference(step, expected, bound.logprob):
            differences.append(f"at answer token {index}, {difference}")
    return Outcome(
        served,
        differences[0] if len(differences) > bound.exempt_fraction * len(steps) else None,
        same_tokens=sum(step.token_id == int(expected.argmax()) for step, expected in steps),
        largest_gap=max(_gap(top, expected) for step, expected in steps for top in step.top),
    )


def table(outcomes: Sequence[Outcome]) -> str:
    rows = [("case", "prompt", "same token", "largest gap", "result")]
    for outcome in outcomes:
        served, is_scored = outcome.served, outcome.largest_gap is not None
        rows.append(
            (
                served.name,
                str(len(served.prompt_ids)),
                f"{outcome.same_tokens}/{len(served.answer)}" if is_scored else "-",
                f"{outcome.largest_gap:.1e}" if is_scored else "-",
                f"DIFFERS: {outcome.first_difference}" if outcome.first_difference else "ok",
            )
        )
    width = max(len(row[0]) for row in rows)
    return "\n".join("{:{width}}  {:>6}  {:>10}  {:>11}  {}".format(*r, width=width) for r in rows)


def _difference(step: Logprob, expected: Tensor, bound: float) -> str | None:
    """The checks use `not x <= bound`, so that a NaN counts as a difference."""
    for top in (step, *step.top):
        if not _gap(top, expected) <= bound:
            return (
                f"id {top.token_id} has logprob {top.logprob:.4f} served, and "
                f"{expected[top.token_id]:.4f} in transformers"
            )
    # The top two tokens may swap places if each is off by the bound.
    lead = expected.max() - expected[step.token_id]
    if not lead <= 2 * bound:
        return f"id {step.token_id} was served, and {expected.argmax()} leads it by {lead:.4f}"
    return None


def _gap(scored: Logprob, expected: Tensor) -> float:
    return abs(scored.logprob - float(expected[scored.token_id]))


def _turns(served: ServedCase) -> list[Turn]:
    reports = iter(served.media)
    turns = []
    for message in served.messages:
        parts = [_read(p, next(reports)) if isinstance(p, Path) else str(p) for p in message.parts]
        turns.append(Turn(message.role, parts))
    return turns


def _read(file: Path, report: MediaReport) -> Part:
    try:
        if report.kind == "image":
            return media.read_image(file)
        return media.read_clip(file, report.timestamps_s)
    except (OSError, ValueError, av.FFmpegError) as error:
        raise StartupError(
            f"The reference cannot read {file}: {error}. Try a PNG, a JPEG or an MP4."
        ) from error
