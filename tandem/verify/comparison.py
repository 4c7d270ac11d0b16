"""Compares the served answers with the reference's logprobs, and prints the results."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import av
import click
import torch
import transformers
from torch import Tensor

from tandem.client.results import Logprob, MediaReport
from tandem.verify import media, models, processors
from tandem.verify.bounds import Bound, bound_for
from tandem.verify.cases import ServedCase
from tandem.verify.processors import Part, Turn
from tandem.verify.reference import Reference
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Outcome:
    served: ServedCase
    first_difference: str | None
    # These two are None if the prompts differ.
    same_tokens: int | None = None
    largest_gap: float | None = None


def compare_all(
    served: Sequence[ServedCase], checkpoint: Checkpoint, precision: str, kernels: str, device: str
) -> bool:
    """Runs transformers on each case, prints the comparison, and returns whether all match."""
    bound = bound_for(
        is_float32=precision == "float32",
        rounds_inputs=kernels != "torch" and models.has_4_bit_layers(checkpoint),
        has_experts="num_experts_per_tok" in checkpoint.text_config,
    )
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False  # TF32 convolutions keep only 11 bits.
    log.info("Loading the reference")
    reference = Reference(checkpoint, device=device)
    outcomes = []
    for case in served:
        log.info("Asking transformers: %s", case.name)
        outcomes.append(_compare(case, reference, bound))

    click.echo(
        f"Served in {precision}, beside transformers {transformers.__version__} in float32 on "
        f"{device}.\n{bound}\n\n{_table(outcomes)}\n"
    )
    for subject in reference.unchecked:
        click.echo(f"Not checked: {subject}.")
    for outcome in outcomes:
        if outcome.first_difference and (steps := _server_only_steps(outcome.served)):
            click.echo(
                f"The case '{outcome.served.name}' may differ only because the reference omits "
                f"these steps of the server: {', '.join(steps)}. Try a video that needs none."
            )
    if bound.tighter_flags:
        click.echo(f"A small fault can hide in that bound. For a tight one: {bound.tighter_flags}.")
    failures = sum(outcome.first_difference is not None for outcome in outcomes)
    is_qwen2 = checkpoint.config["model_type"] in ("qwen2_vl", "qwen2_5_vl")
    if failures and is_qwen2 and processors.is_older_than_followed():
        click.echo(
            "Tandem follows transformers {}.{}, and older versions give this model's videos other "
            "positions. Upgrade it, and run this again.".format(*processors.FOLLOWED_VERSION)
        )
    total = len(outcomes)
    click.echo(f"{failures} of {total} cases differ." if failures else f"All {total} cases match.")
    return not failures


def _compare(served: ServedCase, reference: Reference, bound: Bound) -> Outcome:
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


def _server_only_steps(served: ServedCase) -> list[str]:
    files = [part for each in served.messages for part in each.parts if isinstance(part, Path)]
    videos = [f for f, report in zip(files, served.media, strict=True) if report.kind == "video"]
    return [step for video in videos for step in media.server_only_steps(video)]


def _table(outcomes: Sequence[Outcome]) -> str:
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
