"""Writes WebVTT subtitles."""

from html import escape
from typing import BinaryIO

from tandem.export.lines import CurrentLines
from tandem.export.options import Options
from tandem.export.subtitles import cues_of


def write(lines: CurrentLines, file: BinaryIO, options: Options) -> None:
    file.write(b"WEBVTT\n\n")
    for cue in cues_of(lines, options.source):
        file.write(f"{cue.times('.')}\n{escape(cue.text, quote=False)}\n\n".encode())
