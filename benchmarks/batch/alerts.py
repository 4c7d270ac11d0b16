"""Compares the alert "Is there a person?" on room.mp4 with what its frames show.

    python -m benchmarks.batch.alerts PATH/room.mp4 [--exact]

docs/performance.md says where the recording comes from. Exits with 1 if a visit is missed, split or
invented.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tandem import launch, run_batch
from tandem.batch.questions.alerts import THRESHOLD
from tandem.batch.questions.intervals import intervals_of
from tandem_core.model.checkpoint import DEFAULT_MODEL

# Model-labelled, from one frame a second: the first and the last second that shows a person.
VISITS = [(7, 19), (23, 44), (51, 69), (75, 86), (93, 119), (124, 135)]
WINDOW_S = 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recording", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--exact", action="store_true", help="skip and reuse nothing")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, launch(args.model) as client:
        report = run_batch(
            client,
            args.recording,
            Path(scratch, "alerts.jsonl"),
            alert={"person": "Is there a person?"},
            window=WINDOW_S,
            num_frames=2,
            skip_still=not args.exact,
            reuse_still=not args.exact,
        )
        lines = [json.loads(line) for line in report.output.read_bytes().splitlines()]
    lines.sort(key=lambda line: line["start_s"])
    print(f"{len(lines)} windows, {sum('skipped' in line for line in lines)} of them still")
    groups: dict[str, list[float]] = {"a person throughout": [], "nobody": [], "both": []}
    for line in lines:
        start_s, end_s = line["start_s"], line["end_s"]
        is_inside = any(first <= start_s and end_s <= last for first, last in VISITS)
        # Someone may be seen up to a second before the first label, and after the last.
        is_outside = all(end_s <= first - 1 or last + 1 <= start_s for first, last in VISITS)
        group = "a person throughout" if is_inside else "nobody" if is_outside else "both"
        groups[group].append(line["alerts"]["person"])
    for group, values in groups.items():
        print(f"{len(values)} windows with {group}: {min(values):.2f} to {max(values):.2f}")
    found = [(each.start_s, each.end_s) for each in intervals_of("", lines, THRESHOLD)]
    print("Visits:", VISITS)
    print("Alerts:", found)
    if len(found) != len(VISITS):
        return 1
    pairs = zip(found, VISITS, strict=True)
    error_s = max(abs(a - b) for pair in pairs for a, b in zip(*pair, strict=True))
    print(f"The largest difference at an end is {error_s:g} s")
    return 0 if error_s <= 2 * WINDOW_S else 1


if __name__ == "__main__":
    sys.exit(main())
