import csv
import json

import pandas as pd
import pyarrow.parquet as pq
import pytest

from tandem.export import table
from tests.tandem.export.stored import ERROR, export_rows

JSON_OBJECT = {"type": "json_object"}


@pytest.fixture(autouse=True, params=[1, 1 << 18], ids=["many batches", "one batch"])
def _batch_size(request, monkeypatch):
    monkeypatch.setattr(table, "_BATCH_BYTES", request.param)


def parquet_columns(path):
    stored = pq.read_table(path)
    assert list(pd.read_parquet(path).columns) == stored.column_names
    return stored.to_pydict()


def csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_parquet_keeps_every_value_of_every_column(tmp_path, caplog):
    wide = {str(number): 1 for number in range(101)}
    cases = {
        "whole": ([1, -(2**63)], [1, -(2**63)]),
        "numbers": ([1, "<<2.50>>"], [1.0, 2.5]),
        "floats": (["<<0.10000000000000001>>", "<<-Infinity>>"], [0.1, float("-inf")]),
        "digits": (["007", "NaN"], ["007", "NaN"]),
        "blank": (["a", "<<NaN>>"], ["a", None]),
        "nothing": ([None, None], [None, None]),
        "lists": ([[], [1, None]], [[], [1, None]]),
        "objects": ([{}, {"a": [{"b": 1}]}], [{"a": None}, {"a": [{"b": 1}]}]),
        "empty": ([{}, None], ["{}", None]),
        "bytes\udce9": (["caf\udce9", "é"], ["caf\\udce9", "é"]),
        "mixed": ([7, "x"], ["7", "x"]),
        "flags": ([True, 1], ["true", "1"]),
        "shapes": ([["a"], {"a": "<<1.10>>"}], ['["a"]', '{"a": 1.10}']),
        "items": ([[1], ["a"]], [["1"], ["a"]]),
        "huge": ([2**63, f"<<{'9' * 5000}>>"], [str(2**63), "9" * 5000]),
        "rounded": ([2**53 + 1, 0.5], [str(2**53 + 1), "0.5"]),
        "exact": (["<<0.12345678901234567890>>", 1], ["0.12345678901234567890", "1"]),
        "range": (["<<1e400>>", "<<1e-400>>"], ["1e400", "1e-400"]),
        "ids": ([[2**53 + 1, None], []], [[str(2**53 + 1), None], []]),
        "lookup": ([{"a": 1}, wide], ['{"a": 1}', json.dumps(wide)]),
    }
    rows = [{name: given[index] for name, (given, _) in cases.items()} for index in (0, 1)]
    columns = parquet_columns(export_rows(tmp_path, rows, ".parquet"))
    for name, (_, expected) in cases.items():
        assert repr(columns[name.replace("\udce9", "\\udce9")]) == repr(expected), name
    assert caplog.text.endswith(": " + ", ".join(list(cases)[10:]) + "\n")


def test_pandas_reads_a_late_column_of_long_ids_exactly(tmp_path):
    rows = [{"error": ERROR}, {}, {"id": 2**63 - 1, "seen": True}]
    frame = pd.read_parquet(export_rows(tmp_path, rows, ".parquet"))
    assert frame["id"].tolist() == [pd.NA, pd.NA, 2**63 - 1]
    assert frame["seen"].dtype == "boolean"
    assert frame["error"].tolist() == [ERROR, None, None]


def test_a_job_without_lines_gives_a_table_without_rows(tmp_path):
    assert parquet_columns(export_rows(tmp_path, [], ".parquet")) == {"caption": [], "error": []}
    assert csv_rows(export_rows(tmp_path, [], ".csv")) == [["caption", "error"]]


def test_json_captions_become_columns_and_keep_their_text(tmp_path, caplog):
    captions = ['{"n": 2, "Path": "x", "error": true}', '{"n": 3, "ta', "Sorry", '{"tags": ["a"]}']
    captions.append('{"a": ' + "[" * 700 + "]" * 700 + "}")
    rows = [{"caption": text} for text in captions]
    rows[1]["finish_reason"] = "length"
    rows.append({"error": ERROR, "tags": "own", "caption_tags": "own too"})
    columns = parquet_columns(export_rows(tmp_path, rows, ".parquet", response_format=JSON_OBJECT))
    assert columns["caption"] == [*captions, None]
    assert columns["n"] == [2, *[None] * 5]
    assert (columns["path"][0], columns["caption_Path"][0]) == ("0.mp4", "x")
    assert (columns["error"][0], columns["caption_error"][0]) == (None, True)
    assert (columns["tags"][5], columns["caption_caption_tags"][3]) == ("own", ["a"])
    reasons = [text and text[:9] for text in columns["caption_parse_error"]]
    assert reasons == [None, "cut short", "not valid", None, "not valid", None]
    assert "are not JSON: 3. The first is in" in caplog.text


def test_the_schema_gives_the_columns_and_types_that_no_caption_shows(tmp_path):
    node = {"properties": {"name": {"type": "string"}, "next": {"$ref": "#/$defs/Node"}}}
    properties = {
        "score": {"type": "number"},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "open": {"type": ["boolean", "null"]},
        "level": {"enum": [1, 2]},
        "nodes": {"type": "array", "items": {"$ref": "#/$defs/Node"}},
    }
    schema = {"type": "object", "properties": properties, "$defs": {"Node": node}}
    given = {"type": "json_schema", "json_schema": {"schema": schema}}
    rows = [{"caption": '{"nodes": [], "score": 1}'}]
    out = export_rows(tmp_path, rows, ".parquet", response_format=given)
    assert [(field.name, str(field.type)) for field in pq.read_schema(out)][2:7] == [
        *(("score", "double"), ("count", "int64"), ("open", "bool"), ("level", "int64")),
        ("nodes", "list<element: struct<name: string, next: string>>"),
    ]
    assert parquet_columns(out)["score"] == [1.0]


def test_each_question_has_its_own_columns(tmp_path):
    reasons = {"who": "stop", "age": "stop"}
    rows = [
        {"who": '{"n": 1}', "age": "12", "finish_reasons": reasons},
        {"who": '{"n": 1.10}', "age": "12", "finish_reasons": reasons | {"age": "length"}},
    ]
    ask = {"who": "Who?", "age": "How old?"}
    out = export_rows(tmp_path, rows, ".jsonl", response_format=JSON_OBJECT, ask=ask)
    first, second = (json.loads(each, parse_float=str) for each in out.read_text().splitlines())
    assert (first["who_n"], first["age_value"], second["who_n"]) == (1, 12, "1.10")
    assert [name for name in first | second if "error" in name] == ["age_parse_error"]


def test_a_single_question_is_parsed_and_an_input_named_caption_is_not(tmp_path):
    rows = [{"caption": '{"n": 1}', "who": '{"n": 2}'}]
    out = export_rows(tmp_path, rows, ".csv", response_format=JSON_OBJECT, ask={"who": "Who?"})
    [row] = pd.read_csv(out).to_dict("records")
    assert {name: value for name, value in row.items() if name.endswith("_n")} == {"who_n": 2}


def test_invented_fields_do_not_add_columns_without_limit(tmp_path, caplog):
    rows = [{"caption": json.dumps({f"field{number}": 1})} for number in range(230)]
    header, *records = csv_rows(export_rows(tmp_path, rows, ".csv", response_format=JSON_OBJECT))
    assert sum(name.startswith("field") for name in header) == 200
    assert records[-1][1] == rows[-1]["caption"]
    assert "Only the first 200 fields" in caplog.text


def test_no_csv_cell_is_a_formula(tmp_path):
    formulas = ["=1+1", "+1+1", "-1+1", "@SUM(1)", "\tx", "\r=1", " \n=1", "\ufeff=1", "\uff1d1"]
    formulas += ["+15551234", "-1\n=1"]
    plain = ["-5", "a=1", 'x",=1', "a;=1", "two\nlines", "é"]
    numbers = [-5, "<<-1.50e-3>>", 10**30]
    rows = [{"=name": value} for value in (*formulas, *plain, *numbers)]
    rows.append({"caption": '{"@key": "=2"}'})
    out = export_rows(tmp_path, rows, ".csv", response_format=JSON_OBJECT)
    header, *records = csv_rows(out)
    assert [record[header.index("'=name")] for record in records] == [
        *(f"'{text}" for text in formulas),
        *plain,
        *("-5", "-1.50e-3", str(10**30), ""),
    ]
    assert records[-1][header.index("'@key")] == "'=2"
    assert b',"a;=1",' in out.read_bytes()
    assert len(pd.read_csv(out)) == len(rows)


def test_jsonl_has_the_stored_lines_unchanged(tmp_path):
    rows = [{"price": "<<1.10>>", "name": "caf\udce9", "caption": "{}"}, {"error": ERROR}]
    out = export_rows(tmp_path, rows, ".jsonl")
    stored = [(tmp_path / name).read_bytes() for name in ("job.jsonl", "job.errors.jsonl")]
    assert out.read_bytes() == b"".join(stored)
