"""A job's rows in the input's order, each with the key that its lines have."""

import pickle
import sqlite3
from collections.abc import Iterator

from tandem.batch.inputs.rows import Row
from tandem.batch.store.resume import edited_rows
from tandem.batch.store.resume.earlier_lines import EarlierLines

_HAS_LINES = "EXISTS (SELECT 1 FROM lines WHERE lines.key = rows.key)"
_HAS_ROW = "EXISTS (SELECT 1 FROM rows WHERE rows.key = lines.key)"
_OF_REQUEST = "key > :request || '-' AND key < :request || '.'"  # "." follows "-".


class RowTable:
    def __init__(self, database: sqlite3.Connection, earlier: EarlierLines) -> None:
        self._execute, self._earlier = database.execute, earlier
        self._execute("CREATE TABLE rows (position INTEGER PRIMARY KEY, key UNIQUE, is_skipped)")
        self._execute("CREATE TABLE copies (identity PRIMARY KEY, last) WITHOUT ROWID")
        self._execute("CREATE TABLE pending (position INTEGER PRIMARY KEY, row)")

    def add(self, position: int, identity: str) -> str:
        """Returns the row's key. A key has no position, so rows may be reordered between runs."""
        insert, key = "INSERT OR IGNORE INTO rows VALUES (?, ?, 0)", f"{identity}-0"
        if not self._execute(insert, (position, key)).rowcount:
            # Identical rows are numbered, so that each gets a line.
            query = "SELECT last + 1 FROM copies WHERE identity = ?"
            [copy] = self._execute(query, [identity]).fetchone() or [1]
            self._execute("INSERT OR REPLACE INTO copies VALUES (?, ?)", (identity, copy))
            self._execute(insert, (position, key := f"{identity}-{copy}"))
        return key

    def mark_skipped(self, position: int) -> None:
        self._execute("UPDATE rows SET is_skipped = 1 WHERE position = ?", [position])

    def add_pending(self, position: int, row: Row) -> None:
        self._execute("INSERT INTO pending VALUES (?, ?)", (position, pickle.dumps(row)))

    def pending(self) -> Iterator[tuple[str, Row]]:
        query = "SELECT key, row FROM pending CROSS JOIN rows USING (position) ORDER BY position"
        return ((key, pickle.loads(row)) for key, row in self._execute(query))

    def order(self) -> Iterator[tuple[int, str]]:
        """The rows that have a line, or will get one."""
        return self._execute("SELECT position, key FROM rows WHERE NOT is_skipped ORDER BY 1")

    def count_pending(self) -> int:
        return int(self._execute("SELECT count(*) FROM pending").fetchone()[0])

    def count_removed(self) -> int:
        """The rows that have a caption, but are not in the input."""
        query = f"SELECT count(DISTINCT key) FROM lines WHERE NOT {_HAS_ROW} AND NOT is_error"
        return int(self._execute(query).fetchone()[0])

    def take_edited_rows(self) -> Iterator[tuple[int, str, Row]]:
        """Gives each pending row whose other columns were edited the key of its old lines.

        Yields its position, that key and the row. The row is then no longer pending.
        """
        self._execute(f"""CREATE TABLE requests AS
            SELECT DISTINCT substr(key, 1, instr(key, '-') - 1) FROM lines WHERE NOT {_HAS_ROW}""")
        old_query = f"""SELECT key FROM lines WHERE {_OF_REQUEST} AND NOT {_HAS_ROW}
            GROUP BY key ORDER BY min(rowid)"""
        new_query = f"""SELECT key, position, row FROM rows CROSS JOIN pending USING (position)
            WHERE {_OF_REQUEST} AND NOT {_HAS_LINES} ORDER BY +position"""
        for [request] in self._execute("SELECT * FROM requests"):
            old = [key for [key] in self._execute(old_query, {"request": request})]
            found = self._execute(new_query, {"request": request})
            new = {key: (position, pickle.loads(row)) for key, position, row in found}
            ids = {}
            # With one row and one line for a request, there is no choice, and no line must be read.
            if new and len(new) + len(old) > 2:
                ids = {key: edited_rows.ids_of(row.columns) for key, (_, row) in new.items()}
                for key in old:
                    ids[key] = edited_rows.ids_of(self._earlier.columns_of(key))
            for new_key, old_key in edited_rows.match(list(new), old, ids).items():
                position, row = new[new_key]
                self._execute("UPDATE rows SET key = ? WHERE position = ?", (old_key, position))
                self._execute("DELETE FROM pending WHERE position = ?", [position])
                yield position, old_key, row
