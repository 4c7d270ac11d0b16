"""Measures the peak memory and the CPU time of `tandem export` on a large job.

    python -m benchmarks.batch.export [--lines N] [--formats parquet csv jsonl]

Each row has one line with a JSON caption, and the lines are far from the input's order. Exits with
1 if an export takes over 300 MB.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MAX_MB = 300
STRIDE = 1_000_003  # A prime, so its multiples visit every row.
SETTINGS = {"column": "path", "response_format": {"type": "json_object"}}
CAPTION = {"scene": "A person in a red coat walks past the shelves of aisle ROW.", "people": 1}
LINE = {
    "path": "2024/shop/ROW.mp4",
    "caption": json.dumps(CAPTION),
    "finish_reason": "stop",
    "usage": {"prompt_tokens": 620, "completion_tokens": 31, "video_tokens": 512},
    "timestamps_s": [3.75, 11.25, 18.75, 26.25],
    "timings": {"tower_s": 0.4312, "decode_s": 0.2871, "total_s": 0.9034},
    "warnings": [],
    "tandem": {"version": 1, "row": "KEY"},
}


def key_of(row: int) -> str:
    digest = hashlib.sha256(b"%d" % row).hexdigest()
    return f"{digest[:16]}-{digest[16:32]}-0"


def write_job(results: Path, count: int) -> None:
    saved = dict.fromkeys(("media_root", "relative_media_root", "model", "fingerprint"), "")
    saved_text = json.dumps({"version": 1, "settings": SETTINGS, **saved})
    results.with_suffix(".job.json").write_text(saved_text)
    with results.with_suffix(".order.tsv").open("w") as order:
        order.writelines(f"{row}\t{key_of(row)}\n" for row in range(count))
    line = '{"id": ROW, ' + json.dumps(LINE)[1:] + "\n"
    rows = (index * STRIDE % count for index in range(count))
    with results.open("w") as file:
        file.writelines(line.replace("ROW", str(row)).replace("KEY", key_of(row)) for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lines", type=int, default=2_500_000)
    parser.add_argument("--formats", nargs="+", default=["parquet", "csv", "jsonl"])
    arguments = parser.parse_args()
    peaks_mb = []
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "job.jsonl")
        write_job(results, arguments.lines)
        print(f"{arguments.lines:,} lines, {results.stat().st_size / 1e6:,.0f} MB", flush=True)
        for suffix in arguments.formats:
            out = Path(scratch, f"export.{suffix}")
            process = subprocess.Popen([sys.executable, "-m", "tandem", "export", results, out])
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, "the export failed"
            out.unlink()
            peaks_mb.append(usage.ru_maxrss * 1024 / 1e6)
            verdict = "within" if peaks_mb[-1] <= MAX_MB else "MISSES"
            seconds = usage.ru_utime + usage.ru_stime
            print(
                f"{suffix:<8}{seconds:5.0f} CPU s, peak {peaks_mb[-1]:.0f} MB, {verdict} {MAX_MB}"
            )
    return 0 if max(peaks_mb) <= MAX_MB else 1


if __name__ == "__main__":
    sys.exit(main())
