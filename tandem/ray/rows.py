"""Turns tables into a job's rows, and checks the first table's columns."""

import pyarrow as pa

from tandem.batch.errors import BatchError
from tandem.batch.inputs import file_columns
from tandem.batch.inputs.columns import check_columns, find_columns
from tandem.batch.inputs.formats.types import Record
from tandem.batch.inputs.rows import Row, RowMaker
from tandem.batch.job import Job
from tandem.batch.questions.checks import ColumnChecks
from tandem.ray.records import records_of

_SOURCE = "the data set"
_SAMPLED_ROWS = 100


class RowReader:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._maker: RowMaker | None = None

    def rows(self, table: pa.Table) -> list[Row]:
        self._maker = self._maker or self._begin(table)
        return [_row(self._maker, record) for record in records_of(table, self._maker.column)]

    def answer_names(self, table: pa.Table) -> list[str]:
        """They depend on no cell, so every block has the same ones."""
        job = self._job
        [own] = find_columns(tuple(table.column_names), job.prompt_name)
        has_caption = job.prompt or job.prompt_template or (job.prompt_name and own)
        return [job.caption_name, *job.ask] if has_caption else list(job.ask)

    def _begin(self, table: pa.Table) -> RowMaker:
        job = self._job
        records = records_of(table.slice(0, _SAMPLED_ROWS), job.column)
        column = file_columns.choose(records, job.column, _SOURCE)
        check_columns([records[0].columns], job.prompt_name, _SOURCE)
        if not ((names := self.answer_names(table)) or job.alert):
            raise BatchError("There is no prompt. Give prompt, prompt_template, ask or alert.")
        files = file_columns.FileColumns(column, is_detected=job.column is None)
        maker = RowMaker(column, files, job.prompt_name, has_one_path=False)

        # One batch is too little to judge the data set by. So an empty cell fails only its row.
        checks = ColumnChecks(job.questions, _SOURCE, job.prompt_name)
        wanted = job.questions.template.names if job.questions.template else []
        cells = dict.fromkeys(table.column_names, "")
        cells |= {
            name: "" for name in wanted if any(find_columns(tuple(cells), name.split(".")[0]))
        }
        may_rename = job.caption_column is not None or job.caption_name not in names
        checks.add(Row(cells, 0, error="It has no prompt"), may_rename_caption=may_rename)
        for record in records:
            if (row := _row(maker, record)).prompt:
                checks.add(row, may_rename_caption=may_rename)
        checks.finish()
        return maker


def _row(maker: RowMaker, record: Record) -> Row:
    row = maker.row(record)
    row.line = 0  # Its place in a batch would mean nothing in a message.
    return row
