"""A job's rows in the input's order, each with the key that its lines have."""

import pickle
import sqlite3
from collections.abc import Iterator

from tandem.batch.inputs.rows import Row
from tandem.batch.store import edited_rows
from tandem.batch.store.earlier_lines import EarlierLines

_HAS_LINES = "EXISTS (SELECT 1 FROM lines WHERE lines.key = rows.key)"
_HAS_ROW = "EXISTS (SELECT 1 FROM rows WHERE rows.key = lines.key)"
_OF_REQUEST = "key > :request || '-' AND key < :request || '.'"  # "." follows "-".


class RowTable:
    def __init__(self, database: sqlite3.Connection, earlier: EarlierLines) -> None:
        self._database, self._earlier = database, earlier
        database.execute("CREATE TABLE rows (position INTEGER PRIMARY KEY, key UNIQUE, row)")
        database.execute("CREATE TABLE copies (identity PRIMARY KEY, last) WITHOUT ROWID")
        # The rows that need no request. Those that another tool has done get no line either.
        database.execute("CREATE TABLE finished (position INTEGER PRIMARY KEY, has_lines)")

    def add(self, position: int, identity: str, row: Row) -> str:
        """Returns the row's key. A key has no position, so rows may be reordered between runs."""
        execute, pickled = self._database.execute, pickle.dumps(row)
        insert, key = "INSERT OR IGNORE INTO rows VALUES (?, ?, ?)", f"{identity}-0"
        if not execute(insert, (position, key, pickled)).rowcount:
            # Identical rows are numbered, so that each gets a line.
            [last] = execute(
                "SELECT last FROM copies WHERE identity = ?", [identity]
            ).fetchone() or [0]
            execute("INSERT OR REPLACE INTO copies VALUES (?, ?)", (identity, last + 1))
            execute(insert, (position, key := f"{identity}-{last + 1}", pickled))
        return key

    def finish(self, position: int, *, has_lines: bool = True) -> None:
        self._database.execute("INSERT INTO finished VALUES (?, ?)", (position, has_lines))

    def unfinished(self, *, with_lines: bool = False) -> Iterator[tuple[int, str, Row]]:
        condition = _HAS_LINES if with_lines else "position NOT IN (SELECT position FROM finished)"
        query = f"SELECT position, key, row FROM rows WHERE {condition} ORDER BY position"
        for position, key, pickled in self._database.execute(query):
            yield position, key, pickle.loads(pickled)

    def order(self) -> Iterator[tuple[int, str]]:
        return self._database.execute("""SELECT position, key FROM rows WHERE position NOT IN
            (SELECT position FROM finished WHERE NOT has_lines) ORDER BY position""")

    def count_removed(self) -> int:
        """The rows that have a caption, but are not in the input."""
        query = f"SELECT count(DISTINCT key) FROM lines WHERE NOT {_HAS_ROW} AND NOT is_error"
        return int(self._database.execute(query).fetchone()[0])

    def match_edited_rows(self) -> None:
        """Gives each row whose other columns were edited the key of its old lines."""
        execute = self._database.execute
        execute(f"""CREATE TABLE requests AS SELECT DISTINCT substr(key, 1, instr(key, '-') - 1)
            FROM lines WHERE NOT {_HAS_ROW}""")
        old_query = f"""SELECT key FROM lines WHERE {_OF_REQUEST} AND NOT {_HAS_ROW}
            GROUP BY key ORDER BY min(rowid)"""
        new_query = f"""SELECT key, row FROM rows WHERE {_OF_REQUEST} AND NOT {_HAS_LINES}
            AND position NOT IN (SELECT position FROM finished) ORDER BY position"""
        for [request] in execute("SELECT * FROM requests"):
            old = [key for [key] in execute(old_query, {"request": request})]
            new = {
                key: edited_rows.ids_of(pickle.loads(row).columns)
                for key, row in execute(new_query, {"request": request})
            }
            # With one row and one line for a request, there is no choice, and no line must be read.
            ids = new | self._ids_of_lines(old) if len(new) + len(old) > 2 else {}
            matches = edited_rows.match(list(new), old, ids)
            update = "UPDATE rows SET key = ? WHERE key = ?"
            self._database.executemany(update, zip(matches.values(), matches, strict=True))

    def _ids_of_lines(self, keys: list[str]) -> dict[str, edited_rows.Ids]:
        earlier = self._earlier
        return {key: edited_rows.ids_of(earlier.columns_of(earlier.of(key)[0])) for key in keys}
