"""Decodes data: URLs. Their media type is ignored, as the encoder finds it from the bytes."""

import base64
import io
import re
from urllib.parse import unquote_to_bytes

from tandem_core import contract
from tandem_core.errors import InvalidMedia, InvalidRequest

_FORM = "Write data:<type>;base64,<bytes>."
_BASE64_MARK = re.compile(r";\s*base64\s*,", re.IGNORECASE)
_MARK_DISTANCE = 256  # How far from the first comma the mark may be.
_NOT_BASE64 = re.compile(r"[^A-Za-z0-9+/=_,\s-]")
_TO_STANDARD = str.maketrans("-_", "+/", " \t\r\n\f")
# A URL is decoded in slices. Each step on a whole video would copy it and hold the GIL.
_SLICE_CHARACTERS = 1 << 20


def is_bare_base64(file_data: str) -> bool:
    """OpenAI's file_data is a data: URL in its examples, and bare base64 in its reference."""
    return ":" not in file_data[:8]


def decode(url: str, earlier_frames: int = 0) -> list[bytes]:
    """Returns one file, or several if commas separate them. Several are the frames of a video."""
    start, is_base64 = (0, True) if is_bare_base64(url) else _find_data(url)
    if not url.isascii() and not url[start:].isascii():
        raise InvalidRequest("The data: URL has characters that are not ASCII.")
    if not is_base64:
        file = _unquote(url, start)
        # Every media file has other bytes than these in its header.
        if not _NOT_BASE64.search(file[:256].decode("latin-1").replace(";", "")):
            raise InvalidRequest(f"The data: URL has no ;base64 before its comma. {_FORM}")
        return [file]
    if url.find("%", start) >= 0:
        url, start = _unquote(url, start).decode("latin-1"), 0
    files = []
    while (end := url.find(",", start)) >= 0:
        files.append(_from_base64(url, start, end))
        contract.check_frames(earlier_frames + len(files))
        start = end + 1
    return [*files, _from_base64(url, start, len(url))]


def _find_data(url: str) -> tuple[int, bool]:
    """Returns where the data starts, and whether it is base64."""
    comma = url.find(",")
    if comma < 0:
        raise InvalidRequest(f"The data: URL has no comma. {_FORM}")
    # Browsers leave commas in the type, as in video/webm;codecs=vp8,opus;base64. But after a
    # percent sign, the mark is a part of a percent-encoded file.
    mark = _BASE64_MARK.search(url, max(0, comma - _MARK_DISTANCE), comma + _MARK_DISTANCE)
    if mark and "%" not in url[comma : mark.start()]:
        return mark.end(), True
    return comma + 1, False


def _unquote(text: str, start: int) -> bytes:
    file = io.BytesIO()
    while start < len(text):
        end = start + _SLICE_CHARACTERS
        if (escape := text.find("%", end - 2, end)) >= 0:
            end = escape
        file.write(unquote_to_bytes(text[start:end]))
        start = end
    return file.getvalue()


def _from_base64(text: str, start: int, end: int) -> bytes:
    file, rest = io.BytesIO(), ""
    try:
        for at in range(start, end, _SLICE_CHARACTERS):
            padded = rest + text[at : min(end, at + _SLICE_CHARACTERS)].translate(_TO_STANDARD)
            digits, padding, after = padded.partition("=")
            if after.strip("="):
                raise ValueError("it goes on after a =")
            whole = len(digits) // 4 * 4
            file.write(base64.b64decode(digits[:whole], validate=True))
            rest = digits[whole:] + padding
        rest = rest.rstrip("=")
        if len(rest) == 1:
            raise ValueError("it is cut short")
        file.write(base64.b64decode(rest + "=" * (-len(rest) % 4), validate=True))
    except ValueError as error:
        stray = _NOT_BASE64.search(text, max(start, at - 3), min(end, at + _SLICE_CHARACTERS))
        cause = f"it has {stray[0]!r}" if stray else error
        if text[start : start + 5].lower() == "data:":
            cause = "it has data: twice"
        raise InvalidRequest(f"The data: URL is not valid base64: {cause}.") from None
    if not file.tell():
        raise InvalidMedia("The data: URL is empty: it has a comma with no bytes after it.")
    return file.getvalue()
