"""Imports a library that only one of the package's extras installs."""

import importlib
import importlib.metadata
import importlib.util
import shlex
import shutil
import sys

from tandem.batch.errors import BatchError


def require(module: str, extra: str, purpose: str) -> None:
    """Call it before `import module`. `purpose` starts the message, such as "Reading Parquet"."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise BatchError(
            f"{purpose} needs {module} ({error}). Run: {install_command(module, extra)}"
        ) from error


def install_command(module: str, extra: str) -> str:
    """Names the extra's libraries, because Tandem is not on PyPI and its folder may be gone."""
    libraries = _libraries_of(extra) or [module.partition(".")[0]]
    if not importlib.util.find_spec("pip") and shutil.which("uv"):  # uv's environments have no pip.
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *libraries])
    return shlex.join([sys.executable, "-m", "pip", "install", *libraries])


def _libraries_of(extra: str) -> list[str]:
    try:
        lines = importlib.metadata.requires("tandem-vlm") or []
    except importlib.metadata.PackageNotFoundError:  # Tandem is only on the import path.
        return []
    return [line.partition(";")[0] for line in lines if line.endswith(f'extra == "{extra}"')]
