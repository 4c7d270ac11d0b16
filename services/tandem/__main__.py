"""The entry point."""

import os


def main() -> None:
    # Read when gRPC loads. Otherwise it logs every connection that closes.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    from tandem.cli import commands

    commands(prog_name="tandem")


if __name__ == "__main__":
    main()
