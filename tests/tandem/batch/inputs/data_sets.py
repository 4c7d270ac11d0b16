"""Writes shards and reads rows."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

from tandem.batch import exact_json
from tandem.batch.inputs.rows import read_rows


def png(number, size=40):
    """Only its first bytes are a PNG's."""
    return b"\x89PNG\r\n\x1a\n" + str(number).encode().ljust(size, b"\0")


def tar_bytes(members):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return data.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def rows_of(source, column=None):
    return list(read_rows(source, column)[1])


def contents(rows):
    return [[file if isinstance(file, str) else file.read() for file in row.files] for row in rows]


def as_json(row):
    return json.loads(exact_json.as_line(row.columns))
