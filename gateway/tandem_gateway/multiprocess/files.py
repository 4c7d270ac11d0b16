"""The files of all of a gateway's processes, in one folder."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tandem_core.v1.media_pb2 import Source
from tandem_gateway.auth import Tenant
from tandem_gateway.media.files import FileStore, StoredFile, no_such_file, reporting_disk_errors
from tandem_gateway.multiprocess.database import Database


class SharedFileStore(FileStore):
    """The database has each file's size, expiry and uses.

    The other facts are in a JSON file beside it, because a client could fill the database with
    long names.
    """

    def __init__(
        self, database: Database, folder: Path, capacity: int, ttl_s: float, labels: int
    ) -> None:
        super().__init__(folder, capacity, ttl_s, labels)
        self._database = database
        # This releases the files of the process that this one replaces.
        database.run("DELETE FROM uses WHERE process = ?", database.process)

    @contextmanager
    def temporary(self, label: str) -> Iterator[StoredFile]:
        file = self._new_file(label)
        with self._database.transaction():
            self._database.run("INSERT INTO files VALUES (?, ?, 0, 0)", file.id, label)
            self._hold(file)
        try:
            yield file
        finally:
            self._release(file)

    @contextmanager
    def add(self, owner: Tenant) -> Iterator[StoredFile]:
        with self.temporary(owner.label) as file:
            yield file
            with reporting_disk_errors():
                _write_facts(file, owner)
            self._expire_in(file, file.lifetime_s or self._ttl_s)

    def find(self, file_id: str, tenant: Tenant) -> StoredFile:
        query = "SELECT expires_at FROM files WHERE id = ? AND expires_at > ?"
        # SQLite cannot take every string that JSON can.
        if file_id.isascii() and (expires_at := self._database.value(query, file_id, time.time())):
            file = StoredFile(self._folder / file_id, expires_at=expires_at)
            try:
                _read_facts(file)
            except FileNotFoundError:  # A cleaner of temporary files has removed it.
                self._set_expiry(file, 0)
            if file.owner == tenant:
                return file
        raise no_such_file(file_id)

    def delete(self, file_id: str, tenant: Tenant) -> None:
        with self._database.transaction():
            self._set_expiry(self.find(file_id, tenant), 0)
        self.remove_expired()

    @contextmanager
    def use(self, file_ids: Iterable[str], tenant: Tenant) -> Iterator[dict[str, StoredFile]]:
        files = {}
        try:
            for file_id in dict.fromkeys(file_ids):
                with self._database.transaction():
                    file = self.find(file_id, tenant)
                    self._hold(file)
                    if file.lifetime_s is None:
                        self._expire_in(file, self._ttl_s)
                files[file_id] = file
            yield files
        finally:
            for file in files.values():
                self._release(file)

    def remove_expired(self) -> None:
        """Removes the expired and deleted files that no request uses."""
        with self._database.transaction():  # It waits for a process that is renewing a file.
            rows = self._database.run(
                "SELECT id FROM files WHERE expires_at <= ? AND id NOT IN (SELECT file FROM uses)",
                time.time(),
            )
        # Outside the transaction, because removing a large file is slow.
        for (file_id,) in rows:
            for path in (self._folder / file_id, _facts_path(self._folder / file_id)):
                with suppress(FileNotFoundError):
                    path.unlink()
            self._database.run("DELETE FROM files WHERE id = ?", file_id)

    def _reserve(self, file: StoredFile, size: int) -> None:
        with self._database.transaction():
            self._used = Counter(dict(self._database.run("SELECT label, bytes FROM disk")))
            super()._reserve(file, size)
            self._database.run("UPDATE files SET bytes = ? WHERE id = ?", size, file.id)

    def _expire_in(self, file: StoredFile, seconds: float) -> None:
        self._set_expiry(file, time.time() + seconds)

    def _set_expiry(self, file: StoredFile, expires_at: float) -> None:
        file.expires_at = expires_at
        self._database.run("UPDATE files SET expires_at = ? WHERE id = ?", expires_at, file.id)

    def _hold(self, file: StoredFile) -> None:
        self._database.run("INSERT INTO uses VALUES (?, ?)", file.id, self._database.process)

    def _release(self, file: StoredFile) -> None:
        one_use = "SELECT rowid FROM uses WHERE file = ? AND process = ? LIMIT 1"
        self._database.run(
            f"DELETE FROM uses WHERE rowid = ({one_use})", file.id, self._database.process
        )
        self.remove_expired()


def _facts_path(path: Path) -> Path:
    return path.with_suffix(".json")


def _write_facts(file: StoredFile, owner: Tenant) -> None:
    facts = [owner.key_digest.hex(), file.source.digest.hex(), file.name, file.purpose]
    _facts_path(file.path).write_text(json.dumps([*facts, file.created_at, file.lifetime_s]))


def _read_facts(file: StoredFile) -> None:
    facts = json.loads(_facts_path(file.path).read_text())
    owner, digest, file.name, file.purpose, file.created_at, file.lifetime_s = facts
    file.source = Source(digest=bytes.fromhex(digest), size_bytes=file.path.stat().st_size)
    file.owner = Tenant(bytes.fromhex(owner))
