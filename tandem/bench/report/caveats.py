"""What a reader must know so as not to be misled by a run's figures."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tandem.bench.load import LoadGenerator
from tandem.bench.targets.base import Options, Target
from tandem.bench.targets.reply import Reply
from tandem.bench.workload.requests import Workload

_NOTABLE_LAG_S = 0.05
_NOTABLE_TOKENS_A_CHUNK = 1.2


def notes_on(
    load: LoadGenerator, target: Target, workload: Workload, options: Options
) -> Iterator[str]:
    yield from _on_the_load(load, workload)
    if replies := [outcome.reply for outcome in load.outcomes if outcome.reply]:
        if len(replies) < len(load.outcomes):
            yield "Times and tokens leave out the failed requests, which may be the slowest."
        yield from _on_answers(replies, target, options)
        yield from _on_caches(target, workload, options)
        if not target.is_tandem:
            yield "There are no times by stage, as the server is not known to be Tandem."


def _on_the_load(load: LoadGenerator, workload: Workload) -> Iterator[str]:
    if unsent := workload.num_prompts - len(load.outcomes):
        yield f"Requests never sent, as the run was stopped: {unsent}."
    if load.held_back:
        yield (
            f"Requests that waited for --max-concurrency: {load.held_back}. Their times include "
            "that wait, and the server saw less than --request-rate."
        )
    if load.worst_lag_s > _NOTABLE_LAG_S:
        yield (
            f"This command itself fell up to {1000 * load.worst_lag_s:.0f} ms behind, and times "
            "can be off by as much. Give it a core, or a machine, of its own."
        )
    counts, files = workload.counts(), Counter(file.kind for file in workload.files)
    if unused := sum(max(0, n - counts[k] * workload.items_in(k)) for k, n in files.items()):
        yield f"Files never sent: {unused}. Raise --num-prompts to send them all."


def _on_answers(replies: Sequence[Reply], target: Target, options: Options) -> Iterator[str]:
    counted = [reply for reply in replies if reply.completion_tokens is not None]
    if uncounted := len(replies) - len(counted):
        yield (
            f"Answers with no usage: {uncounted}. Each of their chunks is counted as one token, "
            "which may be too few."
        )
    if empty := sum(not reply.arrivals for reply in replies):
        yield f"Answers with no text, and so no time to a first token: {empty}."
    if short := sum(reply.finish_reason == "stop" for reply in replies):
        remedy = (
            "The server was sent ignore_eos, and stopped all the same."
            if target.ignores_eos
            else "For equal lengths, give --ignore-eos if the server takes it."
        )
        yield f"Answers that the model ended, within --output-len: {short}. {remedy}"
    if long := sum(reply.output_tokens > options.output_len for reply in replies):
        yield f"Answers longer than --output-len: {long}."
    chunks = sum(len(reply.arrivals) for reply in counted)
    tokens = sum(reply.output_tokens for reply in counted if reply.arrivals)
    if tokens > _NOTABLE_TOKENS_A_CHUNK * chunks:
        yield (
            f"There were {tokens / chunks:.1f} tokens to a chunk. Times between tokens are from "
            "chunk to chunk, and times per token allow for that."
        )


def _on_caches(target: Target, workload: Workload, options: Options) -> Iterator[str]:
    if target.is_tandem:
        if options.use_caches or "cache_salt" in options.extra_body:
            yield "Requests could use the caches, as they had no cache_salt each of their own."
    elif workload.files or workload.prompt is not None:
        yield (
            "The server may have had your files or prompt in its caches. Drawn media and made-up "
            "prompts are new in every request."
        )
    else:
        yield "Prompts and media are new to the server's caches, unless it has had this --seed."
