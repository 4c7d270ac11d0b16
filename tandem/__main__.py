"""The entry point of `tandem` and `python -m tandem`."""

from tandem.cli import commands


def main() -> None:
    commands(prog_name="tandem")


if __name__ == "__main__":
    main()
