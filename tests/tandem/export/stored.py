"""Writes a job's files as `tandem batch` does, without a model."""

import json

from tandem.export.api import export

ERROR = {"code": "invalid_media", "message": "It is damaged."}


def line(row, *, stamp=(), **columns):
    answer = {} if "error" in columns else {"caption": f"about {row}", "finish_reason": "stop"}
    stamp = {"version": 1, "row": f"key-{row}", **dict(stamp)}
    return {"path": f"{row}.mp4", **answer, **columns, "tandem": stamp}


def window(row, index, count, *, revision=0, **columns):
    stamp = {"window": index, "windows": count, "revision": revision}
    return line(row, stamp=stamp, start_s=5.0 * index, end_s=5.0 * index + 5, **columns)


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
