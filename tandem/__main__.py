"""The entry point of `tandem` and `python -m tandem`."""

from tandem.cli import commands
from tandem.process import lifecycle


def main() -> None:
    try:
        commands(prog_name="tandem")
    finally:
        lifecycle.restore_default_signals()


if __name__ == "__main__":
    main()
