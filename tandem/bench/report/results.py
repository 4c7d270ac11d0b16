"""A run's figures, as the JSON from which the table and the plot are made. Times are seconds."""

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
    outcomes: Iterable[RequestRecord],
    target: Target,
    workload: Workload,
    options: Options,
    percentiles: Sequence[float],
) -> Json:
    outcomes = sorted(outcomes, key=lambda outcome: outcome.began_at)
    started_at = outcomes[0].began_at
    duration_s = max(outcome.ended_at for outcome in outcomes) - started_at
    requests = [_request(outcome, started_at, target.is_tandem) for outcome in outcomes]
    completed = [request for request in requests if "error" not in request]
    tokens = {name: _total(completed, f"{name}_tokens") for name in ("prompt", "cached", "output")}
    amounts = {
        "requests": len(completed),
        "prompt_tokens": tokens["prompt"],
        "output_tokens": tokens["output"],
    }
    by_kind = {kind: [each for each in completed if each["kind"] == kind] for kind in KINDS}
    return {
        "version": __version__,
        "target": _settings(target, "prepare"),
        "settings": _settings(workload, "files")
        | _settings(options)
        | {"files": [str(file.path) for file in workload.files], "ignore_eos": target.ignores_eos},
        "planned": dict(workload.counts()),
        "duration_s": duration_s,
        "completed": len(completed),
        "failed": len(requests) - len(completed),
        "failures": _failures(requests),
        "tokens": tokens,
        "per_second": {name: amount and amount / duration_s for name, amount in amounts.items()},
        "times": _times(completed, percentiles),
        "times_by_kind": {kind: _times(own, percentiles) for kind, own in by_kind.items() if own},
        "requests": requests,
    }


def _settings(source: Target | Workload | Options, *left_out: str) -> Json:
    return {f.name: getattr(source, f.name) for f in fields(source) if f.name not in left_out}


def _request(outcome: RequestRecord, started_at: float, has_stages: bool) -> Json:
    reply = outcome.result
    known = {"kind": outcome.kind, "start_s": outcome.began_at - started_at}
    if isinstance(reply, Failure):
        return known | {"e2el_s": outcome.total_s, "cause": reply.cause, "error": str(reply)}
    return known | {
        "ttft_s": outcome.first_token_s,
        "tpot_s": reply.per_token_s,
        "e2el_s": outcome.total_s,
        "prompt_tokens": reply.prompt_tokens,
        "cached_tokens": reply.cached_tokens,
        "output_tokens": reply.output_tokens,
        "finish_reason": reply.finish_reason,
        # Another server's field of that name means something else.
        "timings": dict(reply.timings) if has_stages else None,
        "itl_s": [round(pause_s, 6) for pause_s in reply.pauses_s],
    }


def _total(requests: Sequence[Json], key: str) -> int | None:
    counts = [request[key] for request in requests]
    return None if None in counts else sum(counts)


def _failures(requests: Sequence[Json]) -> list[Json]:
    by_cause: dict[str, Json] = {}
    for request in requests:
        if cause := request.get("cause"):
            first = {"cause": cause, "count": 0, "example": request["error"]}
            by_cause.setdefault(cause, first)["count"] += 1
    return sorted(by_cause.values(), key=lambda failure: -failure["count"])


def _times(requests: Sequence[Json], percentiles: Sequence[float]) -> Json:
    def spread(values: Iterable[float | None]) -> Json | None:
        if not (known := [value for value in values if value is not None]):
            return None
        ranks = {f"p{rank:g}": float(np.percentile(known, rank)) for rank in percentiles}
        return {"count": len(known), "mean": float(np.mean(known)), **ranks, "max": max(known)}

    timings = [request["timings"] for request in requests if request["timings"]]
    stages = {stage: spread(each.get(stage, 0) for each in timings) for stage in STAGES}
    return {
        "ttft_s": spread(request["ttft_s"] for request in requests),
        "itl_s": spread(pause_s for request in requests for pause_s in request["itl_s"]),
        "tpot_s": spread(request["tpot_s"] for request in requests),
        "e2el_s": spread(request["e2el_s"] for request in requests),
        "stages": stages if timings else None,
    }
