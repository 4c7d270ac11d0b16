"""What each key uses, and the quarantine, for all of a gateway's processes together."""

import math
import time
from contextlib import AbstractContextManager

from tandem_gateway.admission import Ledger, Usage
from tandem_gateway.dispatch.crash_isolation import Quarantine, QuarantineEntry
from tandem_gateway.multiprocess.database import Database

_USAGE = """
SELECT total(bytes), total(bytes * (label = ?)), total(requests * (label = ?)) FROM in_flight
"""


class SharedLedger(Ledger):
    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database
        # This releases the requests of the process that this one replaces.
        database.run("DELETE FROM in_flight WHERE process = ?", database.process)

    def transaction(self) -> AbstractContextManager[None]:
        return self._database.transaction()

    def usage(self, label: str) -> Usage:
        return Usage(*map(int, self._database.run(_USAGE, label, label)[0]))

    def add(self, label: str, size: int, requests: int) -> None:
        super().add(label, size, requests)
        row = self._database.process, label
        if self.bytes[label]:
            held = self.bytes[label], self.requests[label]
            self._database.run("REPLACE INTO in_flight VALUES (?, ?, ?, ?)", *row, *held)
        else:  # Idle keys have no rows, which keeps `usage` quick.
            self._database.run("DELETE FROM in_flight WHERE process = ? AND label = ?", *row)

    def refilled_at(self, label: str) -> float:
        at = self._database.value("SELECT refilled_at FROM token_buckets WHERE label = ?", label)
        return -math.inf if at is None else float(at)

    def set_refilled_at(self, label: str, at: float) -> None:
        self._database.run("REPLACE INTO token_buckets VALUES (?, ?)", label, at)


class SharedQuarantine(Quarantine):
    def __init__(self, database: Database) -> None:
        self._database = database

    def _current_entries(self) -> dict[bytes, QuarantineEntry]:
        # On Linux, all processes have the same monotonic clock.
        rows = self._database.run("SELECT * FROM quarantine WHERE expires_at > ?", time.monotonic())
        return {key: QuarantineEntry(expires_at, message) for key, expires_at, message in rows}

    def _add(self, key: bytes, entry: QuarantineEntry) -> None:
        self._database.run("DELETE FROM quarantine WHERE expires_at <= ?", time.monotonic())
        self._database.run("REPLACE INTO quarantine VALUES (?, ?, ?)", key, *entry)
