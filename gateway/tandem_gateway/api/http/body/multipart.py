"""Parses a multipart upload as it arrives, so that the file is never whole in memory."""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import Request

from tandem_core.errors import InvalidRequest

if TYPE_CHECKING:
    from python_multipart.multipart import MultipartCallbacks

_MAX_NON_FILE_BYTES = 16 << 10


class UploadForm:
    """One part called `file`, and a few short fields. Read `fields` after `file_chunks` ends."""

    def __init__(self, request: Request) -> None:
        kind, parameters = parse_options_header(request.headers.get("content-type"))
        if kind.lower() != b"multipart/form-data" or not parameters.get(b"boundary"):
            raise InvalidRequest("The body must be multipart/form-data, with a part called file.")
        self.filename: str | None = None
        self._request = request
        self._boundary = parameters[b"boundary"]
        self._fields: dict[str, bytearray] = {}
        self._header_name, self._header_value = bytearray(), bytearray()
        self._file_data = bytearray()
        self._current: bytearray | None = None  # Receives the data of the current part.
        self._has_ended = False

    @property
    def fields(self) -> dict[str, str]:
        return {name: value.decode(errors="replace") for name, value in self._fields.items()}

    async def file_chunks(self) -> AsyncIterator[bytes]:
        non_file_bytes = 0
        try:
            parser = MultipartParser(self._boundary, self._callbacks())
            async for data in self._request.stream():
                parser.write(data)
                non_file_bytes += len(data) - len(self._file_data)
                if non_file_bytes > _MAX_NON_FILE_BYTES:
                    raise InvalidRequest(
                        "The form has too much beside its file. Is that part called file?"
                    )
                if self._file_data:
                    yield bytes(self._file_data)
                    self._file_data.clear()
        except FormParserError as error:
            raise InvalidRequest(f"The body is not a valid multipart form: {error}") from None
        if not self._has_ended:
            raise InvalidRequest("The multipart form is cut short.")
        if self.filename is None:
            raise InvalidRequest("The form has no part called file.", param="file")

    def _callbacks(self) -> "MultipartCallbacks":
        return {
            "on_part_begin": lambda: setattr(self, "_current", None),
            "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
            "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
            "on_header_end": self._end_header,
            "on_part_data": self._add_data,
            "on_end": lambda: setattr(self, "_has_ended", True),
        }

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            _, parameters = parse_options_header(bytes(self._header_value))
            name = parameters.get(b"name", b"").decode(errors="replace")
            if name != "file":
                self._current = self._fields[name] = bytearray()
            elif self.filename is None:
                self.filename = parameters.get(b"filename", b"").decode(errors="replace")
                self._current = self._file_data
            else:
                raise InvalidRequest("The form has two files. Upload one at a time.", param="file")
        self._header_name.clear()
        self._header_value.clear()

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        if self._current is None:
            raise InvalidRequest("A part of the form has no Content-Disposition.")
        self._current.extend(data[start:end])
