"""Names the compiled kernels after their source, so that those of another version never load.

After a `git pull`, the old kernels would read the new arguments wrongly. setup.py runs this file
too, so it imports only the standard library.
"""

import hashlib
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).parents[1] / "csrc"


def name_of(variant: str) -> str:
    return f"kernels_{variant}_{_digest(SOURCES)}"


@cache
def _digest(folder: Path) -> str:
    source = b"".join(path.read_bytes() for path in sorted(folder.glob("[a-z]*.[ch]")))
    return hashlib.sha256(source).hexdigest()[:8]
