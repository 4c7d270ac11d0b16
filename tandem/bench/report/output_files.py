"""Writes the JSON file and the plot. Their paths are checked first, so no long run is wasted."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tandem.batch.errors import printable
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Json

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def as_json(results: Json) -> str:
    return json.dumps(results, indent=1)


@dataclass(frozen=True, slots=True)
class OutputFiles:
    json_file: Path | None
    plot_file: Path | None

    def check(self, inputs: Iterable[Path]) -> None:
        if self.plot_file:
            _check_plotting(self.plot_file)
        taken = set(map(os.path.realpath, inputs))
        for path in filter(None, (self.json_file, self.plot_file)):
            if (real := os.path.realpath(path)) in taken:
                raise StartupError(
                    f"{printable(str(path))} is named twice, and would be written over. "
                    "Give each output a name of its own."
                )
            taken.add(real)
            with _writing(path):
                _try_writing(path)

    def write(self, results: Json) -> None:
        if self.json_file:
            with _writing(self.json_file):
                self.json_file.write_text(as_json(results) + "\n")
        if self.plot_file:
            from tandem.bench.report import plot

            with _writing(self.plot_file):
                plot.save(results, self.plot_file)


def _check_plotting(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise StartupError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}.")
    try:
        import tandem.bench.report.plot  # noqa: F401
    except ImportError as error:
        raise StartupError(
            f"--plot needs matplotlib ({error}). Run `pip install matplotlib`, or leave it out."
        ) from None


def _try_writing(path: Path) -> None:
    """Does not change an existing file, and does not leave a new one behind."""
    if not path.exists():
        path.touch()
        path.resolve().unlink()
    elif not path.is_fifo():  # Closing a pipe would tell its reader that the data has ended.
        path.open("a").close()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"Cannot write {printable(str(path))}: {error.strerror}.") from None
