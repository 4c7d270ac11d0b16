"""Compares a job's questions with its rows' columns, before any request is sent."""

import logging

from tandem.batch.errors import BatchError, printable
from tandem.batch.inputs.columns import normalize
from tandem.batch.inputs.rows import Row
from tandem.batch.questions.asking import Questions
from tandem.batch.questions.row_options import option_columns
from tandem.batch.questions.template import cell_at

_MAX_NAMES = 1000  # Rows could each have new column names, and memory must stay bounded.

log = logging.getLogger(__name__)


class ColumnChecks:
    def __init__(self, questions: Questions, source: str, prompt_name: str) -> None:
        self._questions, self._source, self._prompt_name = questions, source, prompt_name
        self._names: dict[str, object] = {}
        self._never_filled = questions.template.names if questions.template else []
        self._own_prompts = 0

    def add(self, row: Row, *, may_rename_caption: bool) -> None:
        """Raises if the job must be refused because of this row."""
        questions = self._questions
        if len(self._names) < _MAX_NAMES:
            self._names |= row.columns
        if self._never_filled:
            self._never_filled = [n for n in self._never_filled if cell_at(row.columns, n) is None]
        self._own_prompts += row.prompt is not None
        has_caption = bool(row.prompt or questions.prompt or questions.template)
        if not (row.prompt or questions.are_given or row.error):
            self._refuse(row, "there is no prompt. Give one with --prompt")
        if "caption" in row.columns and not may_rename_caption and has_caption:
            advice = "Name the new one with --caption-column"
            self._refuse(row, f"there is a column 'caption' already. {advice}")
        for name in questions.ask:
            if name in row.columns:
                self._refuse(row, f"there is a column {name!r} already. Give --ask another name")
        if row.prompt and questions.caption_name in questions.ask:
            advice = "Give --ask another name, or give --prompt-column ''"
            self._refuse(row, f"the answer to its prompt is {questions.caption_name!r}. {advice}")

    def finish(self) -> None:
        """Raises if the template names a column that no row has. Warns of what is not used."""
        questions, names = self._questions, tuple(self._names)
        if self._never_filled and names:
            raise BatchError(
                f"--prompt-template uses {{{self._never_filled[0]}}}, but no row of {self._source} "
                f"has a value for it. The columns are {', '.join(map(repr, names))}."
            )
        if self._own_prompts and questions.prompt:
            log.warning("Rows whose own prompt takes the place of --prompt: %d", self._own_prompts)
        template = questions.template
        used = {normalize(name) for name in template.names} if template else set()
        if self._own_prompts and template and normalize(self._prompt_name) not in used:
            log.warning("Rows whose own prompt gives way to the template: %d", self._own_prompts)
        for name in names:
            braced = f"{{{name}}}"
            if braced in (questions.prompt or ""):
                advice = "To fill in the column, use --prompt-template"
                log.warning("--prompt is sent as it is, with %s. %s", printable(braced), advice)
            if any(braced in prompt for prompt in questions.ask.values()):
                advice = "Only --prompt-template fills in columns"
                log.warning("--ask is sent as it is, with %s. %s", printable(braced), advice)
        self._report_option_columns(printable(", ".join(option_columns(names))))

    def _report_option_columns(self, found: str) -> None:
        if not self._questions.options_from_columns:
            if found:
                log.warning("Not used as options without --options-from-columns: %s", found)
        elif found:
            log.info("Options come from the columns: %s", found)
        else:
            log.warning("--options-from-columns finds no column such as num_frames or max_tokens")

    def _refuse(self, row: Row, cause: str) -> None:
        place = f"{self._source}, line {row.line}" if row.line else self._source
        raise BatchError(f"{place}: {cause}.")
