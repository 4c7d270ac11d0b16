"""The admission limit and the quarantine, for all of a gateway's processes together."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tandem_core.runtime.admission import AdmissionLimit
from tandem_gateway.dispatch.crash_isolation import Quarantine, QuarantineEntry
from tandem_gateway.multiprocess.database import Database


class SharedAdmissionLimit(AdmissionLimit):
    """`used` is this process's part. One process may use the whole limit."""

    def __init__(self, database: Database, limit: int, what: str, flag: str) -> None:
        super().__init__(limit, what, flag)
        self._database = database
        self._save()  # This releases the requests of the process that this one replaces.

    def check(self, cost: int, tenant: bytes = b"") -> None:
        query = "SELECT total(bytes) FROM in_flight WHERE process != ?"
        others = int(self._database.value(query, self._database.process))
        self.used += others
        try:
            super().check(cost, tenant)
        finally:
            self.used -= others

    @contextmanager
    def holding(
        self, cost: int, *, is_admitted: bool = False, tenant: bytes = b""
    ) -> Iterator[None]:
        with ExitStack() as held:
            held.callback(self._save)  # It runs last, when `used` is lower again.
            with self._database.transaction():
                held.enter_context(super().holding(cost, is_admitted=is_admitted, tenant=tenant))
                self._save()
            yield

    def _save(self) -> None:
        self._database.run(
            "REPLACE INTO in_flight VALUES (?, ?)", self._database.process, self.used
        )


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
