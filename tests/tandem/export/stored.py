"""Writes a job's files as `tandem batch` does, without a model."""

import io
import json
import re
from base64 import b64decode

from PIL import Image

from tandem.export.api import export
from tests.support.media.drawing import number_on

ERROR = {"code": "invalid_media", "message": "It is damaged."}


def line(row, *, stamp=(), **columns):
    has_no_answer = columns.keys() & {"error", "skipped"} and "finish_reason" not in columns
    answer = {} if has_no_answer else {"caption": f"about {row}", "finish_reason": "stop"}
    stamp = {"version": 1, "row": f"key-{row}", **dict(stamp)}
    return {"path": f"{row}.mp4", **answer, **columns, "tandem": stamp}


def window(row, index, count, *, revision=0, **columns):
    stamp = {"window": index, "windows": count, "revision": revision}
    return line(row, stamp=stamp, start_s=5.0 * index, end_s=5.0 * index + 5, **columns)


def watched(source, index, **columns):
    """A line of `tandem watch`."""
    answer = {} if columns.keys() & {"error", "skipped"} else {"finish_reason": "stop"}
    times = {"start_s": 10.0 * index, "end_s": 10.0 * index + 10}
    return {"source": source, **times, **columns, **answer, "tandem": {"version": 1}}


def write_job(results, lines, order=None, **settings):
    """`order` maps positions to rows. A string in angle brackets is written without its quotes."""
    for path, is_failed in ((results, False), (results.with_suffix(".errors.jsonl"), True)):
        text = "".join(json.dumps(each) + "\n" for each in lines if ("error" in each) == is_failed)
        path.write_text(text.replace('"<<', "").replace('>>"', ""))
    saved = dict.fromkeys(("media_root", "relative_media_root", "model", "fingerprint"), "")
    settings = {"column": "path", "caption_column": "caption"} | settings
    settings = {name: value for name, value in settings.items() if value is not None}
    saved |= {"version": 1, "settings": settings}
    results.with_suffix(".job.json").write_text(json.dumps(saved))
    if order is not None:
        entries = order.items() if isinstance(order, dict) else enumerate(order)
        text = "".join(f"{position}\tkey-{row}\n" for position, row in entries)
        results.with_suffix(".order.tsv").write_text(text)
    return results


def export_rows(folder, rows, suffix, **settings):
    """Exports a job with one line for each of these dicts of columns. Returns the new file."""
    lines = [line(number, **columns) for number, columns in enumerate(rows)]
    results = write_job(folder / "job.jsonl", lines, range(len(rows)), **settings)
    export([results], out := folder / f"export{suffix}")
    return out


def thumbnails_in(page):
    """Returns the number that each thumbnail shows, by its item and its file."""
    found = re.findall(r'id="thumbnail-([\d-]+)" type="image/jpeg">([^<]*)', page.read_text())
    return {name: number_on(Image.open(io.BytesIO(b64decode(data)))) for name, data in found}
