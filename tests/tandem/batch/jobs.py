"""Writes manifests, runs the command, and reads a job's output."""

import json
import subprocess

from tests.support.tiers.cluster import PATIENCE_S, TANDEM

SHORT_CAPTIONS = {"prompt": "Describe it.", "max_tokens": 4, "detail": "low", "num_frames": 2}


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def pictures(count):
    return [{"id": number, "path": f"{number}.png"} for number in range(count)]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def ids(path):
    return sorted(line["id"] for line in lines(path))


def command(*arguments, **flags):
    given = []
    for name, value in (SHORT_CAPTIONS | flags).items():
        flag = "--" + name.replace("_", "-")
        if value is not False:
            given.append(flag if value is True else f"{flag}={value}")
    return [*TANDEM, "batch", *map(str, arguments), *given]


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, **options)
