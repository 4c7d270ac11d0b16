"""A manifest of small generated videos, in which no two rows have a frame in common."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from tests.support.messages import clip

MOST_CLIPS = 3000
FRAMES_PER_ROW = 2
RATE = 2
ROWS_PER_BAD_FILE = 800
FEWEST_BAD_FILES = 5


class Videos:
    def __init__(self, folder: Path, rows: int) -> None:
        self.folder, self.rows = folder / f"videos-{rows}", rows
        self.manifest = self.folder / "all.jsonl"
        self._clips = min(MOST_CLIPS, math.ceil(rows / 8))
        count = max(FEWEST_BAD_FILES, rows // ROWS_PER_BAD_FILE)
        self.bad_ids = {(2 * n + 1) * rows // (2 * count) for n in range(count)}

    def row(self, number: int) -> dict[str, object]:
        if number in self.bad_ids:
            return {"id": number, "video_path": f"bad/{number}.mp4"}
        # A clip's next row comes after all other clips, when the caches have dropped its file.
        window, which = divmod(number, self._clips)
        times = {"start_s": window, "end_s": window + FRAMES_PER_ROW / RATE}
        return {"id": number, "video_path": f"good/{which}.mp4", **times}

    def write(self) -> None:
        """Does nothing if an earlier run has written the files."""
        if self.manifest.exists():
            return
        for name in ("good", "bad"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        frames = FRAMES_PER_ROW * math.ceil(self.rows / self._clips)
        for which in range(self._clips):
            (self.folder / f"good/{which}.mp4").write_bytes(clip(which, frames, RATE, (64, 48)))
        for number, data in zip(sorted(self.bad_ids), _bad_files(), strict=False):
            if data is not None:
                (self.folder / f"bad/{number}.mp4").write_bytes(data)
        self.write_manifest("all.tmp", range(self.rows)).rename(self.manifest)

    def write_manifest(self, name: str, numbers: list[int] | range) -> Path:
        with (self.folder / name).open("w") as file:
            file.writelines(json.dumps(self.row(number)) + "\n" for number in numbers)
        return self.folder / name


def _bad_files() -> Iterator[bytes | None]:
    """None stands for a missing file."""
    for seed in range(MOST_CLIPS, 2**15):
        whole = clip(seed, frames=4)
        start, end = whole.index(b"mdat") + 4, whole.index(b"moov") - 4
        yield whole[: (start + end) // 2]
        yield whole[:start] + bytes(end - start) + whole[end:]
        yield b"<html>Video %d is not available.</html>" % seed
        yield b""
        yield None
