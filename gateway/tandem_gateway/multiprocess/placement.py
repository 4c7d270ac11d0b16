"""What the parent process tells each of a gateway's processes."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Self

_VARIABLE = "TANDEM_GATEWAY_PLACEMENT"


@dataclass(frozen=True, slots=True)
class Placement:
    index: int  # A restarted process has the index of the one that it replaces.
    metrics_ports: list[int]  # One loopback port for each process.
    database: str
    files_folder: str
    started_at: float

    @classmethod
    def from_environment(cls) -> Self | None:
        """Returns None in a process that no other gateway process started."""
        given = os.environ.get(_VARIABLE)
        return cls(**json.loads(given)) if given else None

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}
