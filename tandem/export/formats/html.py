"""Writes one web page that needs no other file."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import BinaryIO

from tandem.batch.errors import printable
from tandem.batch.questions.alerts import is_raised
from tandem.export.entries import Entry, read_entries
from tandem.export.lines import CurrentLines
from tandem.export.options import Options
from tandem.export.page.document import CHUNK_ITEMS, Chunks, Document
from tandem.export.page.gallery import write_gallery
from tandem.export.page.links import Links
from tandem.export.page.summaries import Summaries
from tandem.export.page.thumbnails import ThumbnailMaker
from tandem.export.page.timelines import Timelines

_MAX_PLAIN_LINES = 2000  # A small page is not compressed, so that tools such as grep can read it.

log = logging.getLogger(__name__)


def write(lines: CurrentLines, file: BinaryIO, options: Options) -> None:
    document = Document(file, is_compressed=lines.count > _MAX_PLAIN_LINES)
    items, sources = Chunks(document, "items"), Chunks(document, "sources")
    links, summaries = Links(lines.jobs[0], options.out), Summaries(lines.jobs)
    totals = _Totals(lines)
    if lines.has_windows:
        timelines = Timelines(items, sources, links, summaries, lines, options.thumbnails)
        wanted, possible = timelines.write(totals.counting())
    else:
        wanted, possible = write_gallery(totals.counting(), items, links, options.thumbnails)
    items.flush()
    sources.flush()
    maker = ThumbnailMaker(links)
    for name, jpeg in maker.make(wanted):
        document.add_jpeg(name, jpeg)

    notes = summaries.problems
    if unused := summaries.unused():
        notes.append(f"Summaries left out, such as that of {unused[0]}, which has no timeline.")
    if len(wanted) < possible:
        which = "spread over the job" if lines.has_windows else "the first ones"
        notes.append(
            f"Thumbnails are limited to {len(wanted):,} of {possible:,}, {which}. "
            "--thumbnails sets the number."
        )
    if links.missing:
        notes.append(
            f"Files that were not found: {links.missing:,}, such as {links.first_missing}."
        )
    if failures := maker.failures:
        notes.append(f"Thumbnails that could not be made: {len(failures):,}. {failures[0]}")
    for note in notes:
        log.warning("%s", printable(note))
    if lines.unfinished_rows:
        notes.insert(0, f"Rows that were not done at this export: {lines.unfinished_rows:,}.")

    saved = lines.jobs[0].saved
    document.add_data(
        "job",
        {
            "title": lines.jobs[0].results_file.stem,
            "model": saved.model if saved else "",
            "prompt": lines.settings.get("prompt") or lines.settings.get("prompt_template"),
            "captionName": lines.answer_columns[0],
            "questions": list(lines.settings.get("ask", {}).items()),
            "alerts": [(name, lines.alert_questions.get(name, "")) for name in totals.raised],
            "threshold": lines.threshold,
            "hasWindows": lines.has_windows,
            "hasSummaries": summaries.exist,
            "chunkItems": CHUNK_ITEMS,
            "counts": {"lines": lines.count, "items": items.count, "sources": sources.count},
            "totals": list(totals.kinds.items()),
            "raised": list(totals.raised.items()),
            "notes": notes,
        },
    )
    document.finish()


class _Totals:
    """How many lines each of the page's filters has."""

    def __init__(self, lines: CurrentLines) -> None:
        self._lines = lines
        self.kinds: Counter[str] = Counter()
        self.raised = Counter(dict.fromkeys(lines.alert_questions, 0))

    def counting(self) -> Iterator[Entry]:
        for entry in read_entries(self._lines):
            self.kinds[entry.state] += 1
            self.kinds["warned"] += bool(entry.warnings)
            self.kinds["cut"] += bool(entry.cut)
            for name, value in entry.alerts.items():
                self.raised[name] += is_raised(value, self._lines.threshold)
            yield entry
