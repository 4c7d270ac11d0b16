"""Computes a run's results as JSON, which the table and the plot read. Times are in seconds."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields

import numpy as np

from tandem.bench.load import RequestRecord
from tandem.bench.targets.base import Options, Target
from tandem.bench.targets.reply import Failure
from tandem.bench.workload.files import KINDS
from tandem.bench.workload.requests import Workload
from tandem_core import __version__
from tandem_core.model.checkpoint import Json

STAGES = {
    "plan_s": "upload and plan",
    "fetch_s": "wait for embeddings",
    "media_decode_s": "read media",
    "tower_s": "tower",
    "queue_s": "queue",
    "prefill_s": "prefill",
    "decode_s": "decode",
}


def results_of(
    records: Iterable[RequestRecord],
    target: Target,
    workload: Workload,
    options: Options,
    percentiles: Sequence[float],
) -> Json:
    records = sorted(records, key=lambda record: record.began_at)
    started_at = records[0].began_at
    duration_s = max(record.ended_at for record in records) - started_at
    requests = [_request(record, started_at, target.is_tandem) for record in records]
    completed = [request for request in requests if "error" not in request]
    tokens = {name: _total(completed, f"{name}_tokens") for name in ("prompt", "cached", "output")}
    counts = {
        "requests": len(completed),
        "prompt_tokens": tokens["prompt"],
        "output_tokens": tokens["output"],
    }
    # A count is None if the server did not report it.
    per_second = {name: count / duration_s if count else count for name, count in counts.items()}
    by_kind = {kind: [each for each in completed if each["kind"] == kind] for kind in KINDS}
    return {
        "version": __version__,
        "target": _as_dict(target, "prepare"),
        "settings": _as_dict(workload, "files")
        | _as_dict(options)
        | {"files": [str(file.path) for file in workload.files], "ignore_eos": target.ignores_eos},
        "planned": dict(workload.counts()),
        "duration_s": duration_s,
        "completed": len(completed),
        "failed": len(requests) - len(completed),
        "failures": _failures(requests),
        "tokens": tokens,
        "per_second": per_second,
        "times": _times(completed, percentiles),
        "times_by_kind": {kind: _times(own, percentiles) for kind, own in by_kind.items() if own},
        "requests": requests,
    }


def _as_dict(source: Target | Workload | Options, *excluded: str) -> Json:
    return {f.name: getattr(source, f.name) for f in fields(source) if f.name not in excluded}


def _request(record: RequestRecord, started_at: float, has_stages: bool) -> Json:
    reply = record.result
    known = {"kind": record.kind, "start_s": record.began_at - started_at}
    if isinstance(reply, Failure):
        return known | {"e2el_s": record.total_s, "cause": reply.cause, "error": str(reply)}
    return known | {
        "ttft_s": reply.arrivals[0].at - record.began_at if reply.arrivals else None,
        "tpot_s": reply.per_token_s,
        "e2el_s": record.total_s,
        "prompt_tokens": reply.prompt_tokens,
        "cached_tokens": reply.cached_tokens,
        "output_tokens": reply.output_tokens,
        "finish_reason": reply.finish_reason,
        # On other servers, such as llama.cpp, `timings` has another meaning.
        "timings": dict(reply.timings) if has_stages else None,
        "itl_s": [round(gap_s, 6) for gap_s in reply.itl_s],
    }


def _total(requests: Sequence[Json], key: str) -> int | None:
    counts = [request[key] for request in requests]
    return None if None in counts else sum(counts)


def _failures(requests: Sequence[Json]) -> list[Json]:
    """One entry for each cause, the most frequent first, with its first message as an example."""
    failed = [request for request in requests if "error" in request]
    examples = {request["cause"]: request["error"] for request in reversed(failed)}
    counts = Counter(request["cause"] for request in failed).most_common()
    return [{"cause": cause, "count": count, "example": examples[cause]} for cause, count in counts]


def _times(requests: Sequence[Json], percentiles: Sequence[float]) -> Json:
    def statistics(values: Iterable[float | None]) -> Json | None:
        if not (known := [value for value in values if value is not None]):
            return None
        ranks = {f"p{rank:g}": float(np.percentile(known, rank)) for rank in percentiles}
        return {"count": len(known), "mean": float(np.mean(known)), **ranks, "max": max(known)}

    timings = [request["timings"] for request in requests if request["timings"]]
    stages = {stage: statistics(each.get(stage, 0) for each in timings) for stage in STAGES}
    return {
        "ttft_s": statistics(request["ttft_s"] for request in requests),
        "itl_s": statistics(gap_s for request in requests for gap_s in request["itl_s"]),
        "tpot_s": statistics(request["tpot_s"] for request in requests),
        "e2el_s": statistics(request["e2el_s"] for request in requests),
        "stages": stages if timings else None,
    }
