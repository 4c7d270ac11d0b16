"""Turns lines into a table, in which each alert and each field of a JSON answer is a column.

Any line can add a column or change its type, so all lines are read once before the first row.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from tandem.batch.errors import printable
from tandem.batch.exact_json import Number
from tandem.export import json_answers
from tandem.export.column_types import ColumnType
from tandem.export.lines import CurrentLines, Line

_BATCH_BYTES = 1 << 18  # Of stored lines. As Python objects, they take about ten times as much.
_MAX_FIELDS = 200  # Without a schema, the model can invent new names in every answer.

log = logging.getLogger(__name__)


class _Field(NamedTuple):
    """A column from a JSON answer or an alert. It gets its name when all others are known."""

    answer: str
    name: str | None
    is_parse_error: bool = False


_Key = str | _Field


class Table:
    def __init__(self, lines: CurrentLines) -> None:
        self._lines = lines
        self._json_answers = lines.answer_columns if json_answers.are_json(lines.settings) else []
        self._types: defaultdict[_Key, ColumnType] = defaultdict(ColumnType)
        self._fields: dict[str, dict[str | None, _Field]] = {n: {} for n in self._json_answers}
        self._alerts = {name: _Field("alerts", name) for name in lines.alert_questions}
        self._stored_names: list[str] = []
        # With --ask, the caption is an answer only if a line says so. It may be an input column.
        self._answered = set(lines.settings.get("ask") or lines.answer_columns)
        if lines.has_only_alerts:
            self._answered.clear()
        self._first_unparsed: Line | None = None
        self._has_more_fields = False
        for answer in self._json_answers:
            for fields in json_answers.example_fields(lines.settings):
                for name in fields:
                    self._fields[answer].setdefault(name, _Field(answer, name))
        for batch in self._batches():
            self._scan(batch)
        self._warn()
        self._names = self._choose_names()
        self.columns = {name: self._types[key] for key, name in self._names.items()}
        self.with_nulls = {name for name, each in self.columns.items() if each.count < lines.count}
        self._add_known_types()

    def batches(self) -> Iterator[list[dict[str, Any]]]:
        """Yields the rows, a few at a time. A row lacks the columns that its line lacks."""
        for batch in self._batches():
            if self._json_answers or self._alerts:
                names = self._names
                yield [{names[k]: v for k, v in self._row(line).items()} for line in batch]
            else:
                yield [line.columns for line in batch]

    def _batches(self) -> Iterator[list[Line]]:
        batch: list[Line] = []
        size = 0
        for line in self._lines:
            batch.append(line)
            if (size := size + line.size) >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _row(self, line: Line) -> dict[Any, Any]:
        if not (self._json_answers or self._alerts):
            return line.columns
        row: dict[_Key, Any] = {}
        reasons = self._lines.finish_reasons(line)
        for name, value in line.columns.items():
            row[name] = value
            if name in self._fields and name in reasons and isinstance(value, str):
                row |= self._parsed(line, name, reasons[name])
            if name == "alerts":
                row |= {self._alerts[n]: each for n, each in self._lines.alerts(line).items()}
        return row

    def _parsed(self, line: Line, answer: str, finish_reason: object) -> dict[_Key, Any]:
        try:
            values = json_answers.fields_of(line.columns[answer], finish_reason)
        except ValueError as error:
            self._first_unparsed = self._first_unparsed or line
            return {_Field(answer, "parse_error", is_parse_error=True): str(error)}
        fields = self._fields[answer]
        for name in values:
            if name not in fields:
                if len(fields) < _MAX_FIELDS:
                    fields[name] = _Field(answer, name)
                else:
                    self._has_more_fields = True
        return {fields[name]: value for name, value in values.items() if name in fields}

    def _scan(self, batch: list[Line]) -> None:
        known = self._stored_names
        for names in dict.fromkeys(tuple(line.columns) for line in batch):
            for index, name in enumerate(names):
                if name not in known:  # A new column goes after the one that it follows here.
                    known.insert(known.index(names[index - 1]) + 1 if index else 0, name)
        self._answered.update(*map(self._lines.finish_reasons, batch))
        rows = [self._row(line) for line in batch]
        for key in dict.fromkeys(chain.from_iterable(rows)):
            self._types[key].add([row.get(key) for row in rows])

    def _choose_names(self) -> dict[_Key, str]:
        stored = [name for name in self._stored_names if name != "error"]
        answers = [name for name in self._lines.answer_columns if name in self._answered]
        answers += ["alerts"] if self._alerts else []
        stored += [name for name in answers if name not in stored]
        stored.insert(max(map(stored.index, answers)) + 1, "error")
        taken = {name.casefold() for name in stored}  # Many readers of tables ignore case.
        names: dict[_Key, str] = {}
        for column in stored:
            names[column] = column
            fields = list(self._alerts.values()) if column == "alerts" else []
            has_prefix = bool(fields) or "ask" in self._lines.settings
            if column in self._fields and column in answers:
                fields = [*self._fields[column].values(), _Field(column, "parse_error", True)]
            for field in fields:
                name = "value" if field.name is None else field.name
                if has_prefix or field.is_parse_error or not field.name:
                    name = f"{column}_{name}"
                while name.casefold() in taken:
                    name = f"{column}_{name}"
                taken.add(name.casefold())
                names[field] = name
        return names

    def _add_known_types(self) -> None:
        """Gives columns their types even if no line has a value."""
        self._types["error"].add([{"code": "", "message": ""}])
        for alert, field in self._alerts.items():
            self._types[field].add([Number("0.5")])
            self._types["alerts"].add([{alert: Number("0.5")}])
        for answer in self._json_answers:
            for fields in json_answers.example_fields(self._lines.settings):
                for name, value in fields.items():
                    self._types[_Field(answer, name)].add([value])

    def _warn(self) -> None:
        if line := self._first_unparsed:
            errors = [_Field(answer, "parse_error", True) for answer in self._json_answers]
            log.warning(
                "Answers that are cut short or are not JSON: %d. The first is in %s, line %d. "
                "Their text is kept, and a column that ends in _parse_error gives the reason",
                sum(self._types[key].count for key in errors),
                printable(str(line.path)),
                line.number,
            )
        if self._has_more_fields:
            log.warning(
                "Only the first %d fields of the answers are columns. The text has all of them",
                _MAX_FIELDS,
            )
