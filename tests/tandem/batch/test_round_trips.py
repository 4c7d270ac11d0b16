"""Any rows that the csv and json modules write are read back unchanged."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.batch import exact_json
from tandem.batch.inputs.rows import read_rows

ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
ENDINGS = st.sampled_from(["\n", "\r\n", "\r"])
PIECES = [*",;|\t\"'\n\r {[#\\1é猫\u2028", "video", "path", "prompt", "a.mp4"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
PATHS = st.builds(
    "{}{}{}".format,
    st.sampled_from(["a", "1", "猫", "day 1/", "video/"]),
    st.text(",;|\"' {[#\\1é.", max_size=4),
    st.sampled_from([".mp4", ".JPG", ".raw9"]),
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("manifest") / "in"

    def read(text, encoding, column=None):
        path.write_bytes(text.encode(encoding))
        return list(read_rows(path, column)[1])

    return read


@given(
    st.lists(st.fixed_dictionaries({"path": PATHS, "prompt": TEXTS, "note": TEXTS}), min_size=1),
    st.permutations(["path", "prompt", "note"]),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ENCODINGS,
)
def test_csv(read, rows, names, delimiter, quoting, encoding):
    # Spaces after a delimiter are not a part of a cell that has no quotes.
    if quoting == csv.QUOTE_MINIMAL:
        rows = [{name: cell.lstrip(" ") for name, cell in row.items()} for row in rows]
    text = io.StringIO(newline="")
    writer = csv.DictWriter(text, names, delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    assert [row.columns for row in read(text.getvalue(), encoding, "path")] == rows


@given(
    st.lists(st.fixed_dictionaries({"path": PATHS, "note": JSON}), min_size=1, max_size=3),
    st.booleans(),
    ENDINGS,
    ENCODINGS,
)
def test_jsonl_from_the_manifest_to_the_output(read, rows, is_ascii, ending, encoding):
    text = ending.join(json.dumps(row, ensure_ascii=is_ascii) for row in rows)
    output = b"".join(exact_json.as_line(row.columns) for row in read(text, encoding, "path"))
    assert [json.loads(line) for line in output.decode().splitlines()] == rows


@given(st.sampled_from([[], ["path"]]), st.lists(PATHS), ENDINGS, ENCODINGS)
def test_a_list_of_files(read, header, paths, ending, encoding):
    paths = ["first.mp4", *paths]
    assert [row.path for row in read(ending.join(header + paths), encoding)] == paths
