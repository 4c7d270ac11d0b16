"""Reading data: URLs. Their media type is not trusted: the bytes say what a file is."""

import base64
from urllib.parse import unquote, unquote_to_bytes

from tandem_core.errors import InvalidRequest

_TO_STANDARD = str.maketrans("-_", "+/", " \t\r\n")


def decode(url: str) -> list[bytes]:
    """One file, or a video's frames where commas part several."""
    header, comma, payload = url.partition(",")
    if header[:5].lower() != "data:" or not comma:
        raise InvalidRequest(
            "This server does not fetch URLs or read paths. Send the file's bytes as "
            "data:<type>;base64,<bytes>."
        )
    if not payload.isascii():
        raise InvalidRequest("The data: URL has characters that are not ASCII.")
    if not header.lower().endswith(";base64"):
        return [unquote_to_bytes(payload)]
    return [_from_base64(piece) for piece in unquote(payload).split(",")]


def _from_base64(text: str) -> bytes:
    digits = text.translate(_TO_STANDARD).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise InvalidRequest(f"The data: URL is not valid base64 ({error}).") from None
