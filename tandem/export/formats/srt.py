"""Writes SubRip subtitles. The format has no escapes, so markup is broken by other means."""

import re
from typing import BinaryIO

from tandem.export.lines import CurrentLines
from tandem.export.options import Options
from tandem.export.subtitles import cues_of

# Players hide whatever is between braces or angle brackets, so these become full-width forms.
_BRACKET = re.compile(r"[{}]|<(?=[a-zA-Z/]|.*>)", re.DOTALL)
_FULL_WIDTH_OFFSET = 0xFEE0
# An invisible word joiner is enough inside a time's arrow, a line break (\N) and an entity.
_INSIDE_CODE = re.compile(r"(?<=--)(?=>)|(?<=\\)(?=[Nnh])|(?<=&)(?=#?\w+;)")


def write(lines: CurrentLines, file: BinaryIO, options: Options) -> None:
    for number, cue in enumerate(cues_of(lines, options.source), 1):
        text = _BRACKET.sub(lambda found: chr(ord(found[0]) + _FULL_WIDTH_OFFSET), cue.text)
        text = _INSIDE_CODE.sub("\u2060", text)
        file.write(f"{number}\n{cue.times(',')}\n{text}\n\n".encode())
