"""Regenerate tandem_core.v1 from proto/, or with --check, fail if it is out of date."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STUBS = ROOT / "services" / "tandem_core" / "v1"

# protoc names Python modules after the .proto paths, but the stubs live in tandem_core.
# Service and message names on the wire keep `tandem.v1`.
MODULE_PATH = re.compile(r"\btandem\.v1(?= import |\.\w+_pb2)")


def generate() -> dict[str, str]:
    protos = sorted((ROOT / "proto").rglob("*.proto"))
    with_service = [proto for proto in protos if "\nservice " in proto.read_text()]
    plugins = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as out:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}"]
        for outputs, files in (
            ([f"--python_out={out}", f"--mypy_out=quiet:{out}"], protos),
            ([f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}"], with_service),
        ):
            subprocess.run([*protoc, *outputs, *files], check=True, env=os.environ | plugins)
        return {
            path.name: MODULE_PATH.sub("tandem_core.v1", path.read_text())
            for path in Path(out).rglob("*_pb2*")
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    wanted = generate()
    present = {path.name: path.read_text() for path in STUBS.glob("*_pb2*")}
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if check and stale:
        sys.exit(f"Stale stubs: {', '.join(stale)}. Run `make stubs`.")
    for name in stale:
        if name in wanted:
            (STUBS / name).write_text(wanted[name])
        else:
            (STUBS / name).unlink()


if __name__ == "__main__":
    main()
