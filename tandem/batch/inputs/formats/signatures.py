"""Tells from its first bytes what a file or a cell holds."""

import re

_MEDIA = re.compile(
    rb"\xff\xd8\xff[\xc0-\xfe]|\x89PNG|GIF8[79]a|RIFF....(WEBP|AVI )|....ftyp(?!M4[AB])|%PDF-"
    rb"|\x1a\x45\xdf\xa3|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|FLV\x01|YUV4MPEG2 ",
    re.DOTALL,
)
_SAVE_AS = "Save it as Parquet, JSONL or CSV"
_NOT_READ = {
    rb"PK\x03\x04.*(\[Content_Types\]|_rels/|docProps/|xl/|opendocument)|\xd0\xcf\x11\xe0": (
        "a spreadsheet or an office document. Save it as CSV in UTF-8"
    ),
    rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a": "a ZIP, 7z or RAR archive. Unpack it, or make a tar of it",
    rb"\x04\x22\x4d\x18": "compressed with LZ4. Use gzip, bzip2, xz or zstd",
    rb"ARROW1\0|\xff\xff\xff\xff..\0\0": f"an Arrow file. {_SAVE_AS}",
    rb"SQLite format 3\0": f"an SQLite database. {_SAVE_AS}",
    rb"\x80[\x02-\x05]": f"a Python pickle. {_SAVE_AS}",
    rb"version https://git-lfs": "a Git LFS pointer, without the data. Run `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html|\?xml)": "HTML or XML. Its download may have failed",
}


def is_media(head: bytes) -> bool:
    return _MEDIA.match(head) is not None


def is_parquet(head: bytes) -> bool:
    return re.match(rb"PAR[1E][\0-\x08\x15]", head) is not None


def is_tar(head: bytes) -> bool:
    return head[257:265] in (b"ustar\x0000", b"ustar  \0")


def why_not_read(head: bytes) -> str | None:
    """Names a known format that is not an input, and says what to do."""
    return next((why for start, why in _NOT_READ.items() if re.match(start, head, re.DOTALL)), None)
