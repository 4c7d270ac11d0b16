"""`tandem inspect`: shows how a model would see media files, and how many tokens they take."""

import asyncio
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tandem import flags
from tandem.cli.media import as_text, describe_pages, options_by_kind, rereadable
from tandem.process import lifecycle
from tandem_core.errors import TandemError
from tandem_core.model.checkpoint import Checkpoint, Json
from tandem_core.runtime.flags import COUNT, Flag

if TYPE_CHECKING:
    from tandem_encoder.inspection.inspector import Inspector
    from tandem_encoder.media.workers import WorkerPool

_OUTPUTS = (
    flags.MODEL,
    Flag(
        "max-model-len",
        COUNT,
        None,
        "The server's context, which a video with no option must fit. By default, the model's.",
    ),
    Flag(
        "json",
        bool,
        False,
        "Print a line of JSON for each file. It has `file`, and either `error` or the sizes, "
        "times, tokens and warnings.",
    ),
    Flag(
        "save-frames",
        click.Path(file_okay=False, path_type=Path),
        None,
        "Save each picture in this folder, resized as the model gets it.",
    ),
    Flag("sheet", click.Path(dir_okay=False, path_type=Path), None, "Draw a contact sheet here."),
)
_TITLES = ("kind", "size", "duration", "frames", "seen at", "tokens", "file")
_ROW = "{:<6} {:>11} {:>9} {:>6} {:>10} {:>7}  {}"


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@flags.taking(_OUTPUTS, flags.CHECKPOINT, flags.MEDIA_OPTIONS, flags.MEDIA_LIMITS)
def inspect(files: tuple[Path, ...], **settings: Any) -> None:
    """Show what the model would see of files, and the cost."""
    lifecycle.set_up_logging("tandem", "info")
    try:
        all_readable = asyncio.run(_inspect(files, settings))
    except BrokenPipeError:
        raise  # click handles this error, and exits without a message.
    except OSError as error:
        raise click.ClickException(f"Cannot write {error.filename}: {error.strerror}.") from error
    sys.exit(0 if all_readable else 1)


async def _inspect(files: Sequence[Path], settings: dict[str, Any]) -> bool:
    from tandem_encoder.media.workers import WorkerPool

    workers = WorkerPool(1, settings["media_timeout"], settings["media_worker_gb"])
    # The worker and this process both have slow imports, so run them at the same time.
    preparing = asyncio.ensure_future(asyncio.to_thread(_inspector, workers, settings))
    all_readable = True
    async with workers:
        inspector = await preparing
        if not settings["json"]:
            click.echo(_ROW.format(*_TITLES))
        for file in files:
            report = await _report(inspector, file)
            if "error" in report:
                all_readable = False
            click.echo(json.dumps(report, ensure_ascii=False) if settings["json"] else _row(report))
    if inspector.sheet:
        inspector.sheet.save()
    return all_readable


def _inspector(workers: "WorkerPool", settings: dict[str, Any]) -> "Inspector":
    from tandem_encoder.families.registry import family_of
    from tandem_encoder.inspection.inspector import Inspector
    from tandem_encoder.inspection.sheet import ContactSheet
    from tandem_encoder.media.types import MediaLimits
    from tandem_encoder.planning.planner import Planner
    from tandem_encoder.planning.resolution import MediaTokenLimit

    checkpoint = Checkpoint.from_settings(settings, weights=False)
    context = settings["max_model_len"] or checkpoint.text_config.get("max_position_embeddings")
    limits = MediaLimits.from_flags(settings)
    return Inspector(
        Planner(family_of(checkpoint), workers, limits),
        options_by_kind(settings),
        MediaTokenLimit(settings["max_media_tokens"], context, refuses_far_over_context=False),
        settings["save_frames"],
        ContactSheet(settings["sheet"]) if settings["sheet"] else None,
    )


async def _report(inspector: "Inspector", file: Path) -> Json:
    name = as_text(file)
    try:
        with rereadable(file) as path:
            return {"file": name} | await inspector.inspect(path, name)
    except TandemError as error:
        return {"file": name, "error": str(error).removeprefix(f"{name}: ")}


def _row(report: Json) -> str:
    name = "".join(c if c.isprintable() else "?" for c in report["file"])
    if "error" in report:
        return _ROW.format("error", "", "", "", "", "", f"{name}: {report['error']}")
    times = report["timestamps_s"]
    row = _ROW.format(
        report["kind"],
        f"{report['width']}x{report['height']}",
        f"{report['duration_s']:.2f} s" if times else "",
        len(times) or "",
        f"{report['resized_width']}x{report['resized_height']}",
        report["tokens"],
        name,
    )
    notes = [f"at {', '.join(f'{time:.2f}' for time in times)} s"] if times else []
    if report["pages"]:
        notes.append(describe_pages(report["pages"], report["page_count"]))
    if report["computed_share"]:
        notes.append(f"{report['computed_share']:.0%} of the patches are computed")
    notes += [f"Warning: {warning}" for warning in report["warnings"]]
    return "\n".join([row, *(click.wrap_text(note, 100, " " * 7, " " * 10) for note in notes)])
