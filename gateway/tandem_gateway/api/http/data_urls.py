"""Decodes data: URLs. Their media type is ignored, as the encoder finds it from the bytes."""

import base64
import io
from urllib.parse import unquote, unquote_to_bytes

from tandem_core.errors import InvalidRequest

_TO_STANDARD = str.maketrans("-_", "+/", " \t\r\n")
# Base64 is decoded in slices. Each step on a whole video would copy it and hold the GIL.
_SLICE_CHARACTERS = 1 << 20


def as_url(file_data: str) -> str:
    """OpenAI's file_data is a data: URL in its examples, and bare base64 in its reference."""
    return file_data if ":" in file_data[:8] else f"data:;base64,{file_data}"


def decode(url: str) -> list[bytes]:
    """Returns one file, or several if commas separate them. Several are the frames of a video."""
    start = url.find(",") + 1
    if not start:
        raise InvalidRequest("The data: URL has no comma. Write data:<type>;base64,<bytes>.")
    if not url.isascii():
        raise InvalidRequest("The data: URL has characters that are not ASCII.")
    if not url[:start].lower().endswith(";base64,"):
        return [unquote_to_bytes(url[start:])]
    if "%" in url:
        url, start = unquote(url[start:]), 0
    files = []
    try:
        while (end := url.find(",", start)) >= 0:
            files.append(_from_base64(url, start, end))
            start = end + 1
        return [*files, _from_base64(url, start, len(url))]
    except ValueError as error:
        raise InvalidRequest(f"The data: URL is not valid base64 ({error}).") from None


def _from_base64(text: str, start: int, end: int) -> bytes:
    file, digits = io.BytesIO(), ""
    for at in range(start, end, _SLICE_CHARACTERS):
        digits += text[at : min(end, at + _SLICE_CHARACTERS)].translate(_TO_STANDARD)
        whole = len(digits.rstrip("=")) // 4 * 4
        file.write(base64.b64decode(digits[:whole], validate=True))
        digits = digits[whole:]
    digits = digits.rstrip("=")
    padding = "=" * (-len(digits) % 4)
    file.write(base64.b64decode(digits + padding, validate=True))
    return file.getvalue()
