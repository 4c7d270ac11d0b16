"""Imports a library that only one of the package's extras installs."""

import importlib
import shlex
import sys
from pathlib import Path

from tandem.batch.errors import BatchError


def require(module: str, extra: str, purpose: str) -> None:
    """Call it before `import module`. `purpose` starts the message, such as "Reading Parquet"."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise BatchError(
            f"{purpose} needs {module} ({error}). Run: {install_command(extra)}"
        ) from error


def install_command(extra: str) -> str:
    """Tandem is not on PyPI, so pip needs the project's folder."""
    checkout = Path(__file__).resolve().parents[2]
    if (checkout / "pyproject.toml").is_file():
        target = ["--editable", f"{checkout}[{extra}]"]
    else:
        target = [f"/path/to/tandem[{extra}]"]
    return shlex.join([sys.executable, "-m", "pip", "install", *target])
