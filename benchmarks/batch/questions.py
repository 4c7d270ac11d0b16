"""Compares the tower's time for three questions about a clip with its time for one.

    python -m benchmarks.batch.questions [--clips N] [--frames N]

Each job has its own clips, so that no cache helps it at the start. Exits with 1 if the target is
missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tandem import launch, run_batch
from tandem_core.model.checkpoint import DEFAULT_MODEL
from tests.support.messages import clip

QUESTIONS = {"what": "What happens?", "where": "Where is this?", "who": "Who is there?"}
TARGET = 1.3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--clips", type=int, default=4)
    parser.add_argument("--frames", type=int, default=4)
    args = parser.parse_args()
    tower_s = {}
    with tempfile.TemporaryDirectory() as scratch, launch(args.model) as client:
        client.ask("Warm up.", clip(), num_frames=1, max_tokens=2)
        for count in (1, 3):
            (folder := Path(scratch, str(count))).mkdir()
            for number in range(args.clips):
                (folder / f"{number}.mp4").write_bytes(clip(1000 * count + number))
            report = run_batch(
                client,
                folder,
                folder.with_suffix(".jsonl"),
                ask=dict(list(QUESTIONS.items())[:count]),
                num_frames=args.frames,
                max_tokens=16,
                ignore_eos=True,
                progress=False,
            )
            assert report.captioned == args.clips
            tower_s[count] = report.timings["tower_s"]
            print(f"{count} questions: tower {tower_s[count]:.1f} s, job {report.elapsed_s:.1f} s")
    ratio = tower_s[3] / tower_s[1]
    print(f"Three / one: {ratio:.2f}x, which {'meets' if ratio < TARGET else 'MISSES'} {TARGET}")
    return 0 if ratio < TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
