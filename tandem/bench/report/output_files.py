"""Writes the JSON file and the plot. Their paths are checked first, so no long run is wasted."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tandem.batch.errors import printable
from tandem.batch.extras import install_command
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Json

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def as_json(results: Json) -> str:
    return json.dumps(results, indent=1)


def check(json_file: Path | None, plot_file: Path | None, inputs: Iterable[Path]) -> None:
    if plot_file:
        _check_plotting(plot_file)
    taken = set(map(os.path.realpath, inputs))
    for path in filter(None, (json_file, plot_file)):
        if (real := os.path.realpath(path)) in taken:
            raise StartupError(
                f"{printable(str(path))} is named twice, and would be written over. "
                "Give each output a name of its own."
            )
        taken.add(real)
        with _writing(path):  # Neither changes an existing file, nor leaves a new one behind.
            if not path.exists():
                path.touch()
                path.resolve().unlink()
            elif not path.is_fifo():  # Closing a pipe would tell its reader that the data ended.
                path.open("a").close()


def write(results: Json, json_file: Path | None, plot_file: Path | None) -> None:
    if json_file:
        with _writing(json_file):
            json_file.write_text(as_json(results) + "\n")
    if plot_file:
        from tandem.bench.report import plot

        with _writing(plot_file):
            plot.save(results, plot_file)


def _check_plotting(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise StartupError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}.")
    try:
        import tandem.bench.report.plot  # noqa: F401
    except ImportError as error:
        command = install_command("matplotlib", "plot")
        raise StartupError(f"--plot needs matplotlib ({error}). Run: {command}") from None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"Cannot write {printable(str(path))}: {error.strerror}.") from None
