"""Parses a gRPC client's message, after it has checked the size of the result.

Two bytes of protobuf can become a message of 50 bytes, and the parser holds the GIL until it ends.
"""

import math
from contextlib import suppress
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from tandem_core.errors import InvalidRequest
from tandem_gateway.inputs import limits

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
# A packed number may take one byte here, and four or more when it is parsed.
_PACKED_WEIGHT = 4
_VALUE_BYTES = 128
_SMALL_BYTES = 8192  # A message up to this size is parsed without a check.
_QUICK_BYTES, _QUICK_VALUES = 4 << 20, 1000


class Parsed(NamedTuple):
    message: Any
    values: int = 0  # Its fields and list items. It is 0 for a small message.
    extra_bytes: int = 0  # The memory that it needs beyond its serialized size.


class _TooManyValues(Exception):
    pass


def parse_if_quick(message_type: Any, data: bytes) -> Parsed | None:
    """Returns None if the message needs a thread."""
    with suppress(_TooManyValues):
        if len(data) <= _QUICK_BYTES:
            return parse(message_type, data, _QUICK_VALUES)
    return None


def parse(message_type: Any, data: bytes, max_values: float = math.inf) -> Parsed:
    try:
        is_small = len(data) <= _SMALL_BYTES
        values, text = (0, 0) if is_small else _measure(message_type.DESCRIPTOR, data, max_values)
        return Parsed(message_type.FromString(data), values, values * _VALUE_BYTES + text)
    except (DecodeError, LookupError):
        raise InvalidRequest(f"The message is not a valid {message_type.__name__}.") from None


def _measure(root: Any, data: bytes, max_values: float) -> tuple[int, int]:
    """Returns the number of values, and the size of all but the media."""
    values = text = 0
    unread = [(root, 0, len(data))]
    while unread:
        descriptor, at, end = unread.pop()
        while at < end:
            tag, at = _varint(data, at)
            wire_type = tag & 7
            if wire_type == _VARINT:
                at = _varint(data, at)[1]
            elif wire_type == _LENGTH_DELIMITED:
                size, at = _varint(data, at)
                field = descriptor.fields_by_number.get(tag >> 3)
                if field and field.message_type:
                    unread.append((field.message_type, at, at + size))
                elif field and field.is_packed:
                    text += _PACKED_WEIGHT * size
                elif not (field and field.name == "data"):
                    text += size
                at += size
            else:
                at += _FIXED_BYTES[wire_type]
            values += 1
            limits.check_unparsed(values, text)
            if values > max_values:
                raise _TooManyValues
        if at > end:
            raise DecodeError
    return values, text


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Returns the number and the position after it."""
    if data[at] < 0x80:
        return data[at], at + 1
    number = 0
    for index in range(10):
        number |= (data[at + index] & 0x7F) << (7 * index)
        if data[at + index] < 0x80:
            return number, at + index + 1
    raise DecodeError
