"""A regular package, so that no installed package of the same name can hide it."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
