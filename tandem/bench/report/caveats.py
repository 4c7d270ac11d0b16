"""The notes under the table, which say why a run's numbers could mislead."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tandem.bench.load import LoadGenerator
from tandem.bench.targets.base import Options, Target
from tandem.bench.targets.reply import Reply
from tandem.bench.workload.requests import Workload

# Values above these get a note.
_MAX_LOOP_LAG_S = 0.05
_MAX_TOKENS_PER_CHUNK = 1.2


def caveats(
    load: LoadGenerator, target: Target, workload: Workload, options: Options
) -> Iterator[str]:
    yield from _about_load(load, workload)
    if replies := [record.result for record in load.records if isinstance(record.result, Reply)]:
        if len(replies) < len(load.records):
            yield "Times and tokens leave out the failed requests, which may be the slowest."
        yield from _about_answers(replies, target, options)
        yield from _about_caches(target, workload, options)
        if not target.is_tandem:
            yield "There are no times by stage, as the server is not known to be Tandem."


def _about_load(load: LoadGenerator, workload: Workload) -> Iterator[str]:
    if unsent := workload.num_prompts - len(load.records):
        yield f"Requests never sent, as the run was stopped: {unsent}."
    if load.delayed_requests:
        yield (
            f"Requests that waited for --max-concurrency: {load.delayed_requests}. Their times "
            "include that wait, and the server saw less than --request-rate."
        )
    if load.max_loop_lag_s > _MAX_LOOP_LAG_S:
        yield (
            f"This command itself fell up to {1000 * load.max_loop_lag_s:.0f} ms behind, and times "
            "can be off by as much. Give it a core, or a machine, of its own."
        )
    given = Counter(file.kind for file in workload.files)
    sent = Counter({kind: n * workload.items_in(kind) for kind, n in workload.counts().items()})
    if unused := (given - sent).total():
        yield f"Files never sent: {unused}. Raise --num-prompts to send them all."


def _about_answers(replies: Sequence[Reply], target: Target, options: Options) -> Iterator[str]:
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
            "The server was sent ignore_eos, but stopped anyway."
            if target.ignores_eos
            else "For equal lengths, give --ignore-eos if the server takes it."
        )
        yield f"Answers that the model ended, within --output-len: {short}. {remedy}"
    if long := sum(reply.output_tokens > options.output_len for reply in replies):
        yield f"Answers longer than --output-len: {long}."
    chunks = sum(len(reply.arrivals) for reply in counted)
    tokens = sum(reply.output_tokens for reply in counted if reply.arrivals)
    if tokens > _MAX_TOKENS_PER_CHUNK * chunks:
        yield (
            f"There were {tokens / chunks:.1f} tokens to a chunk. Times between tokens are from "
            "chunk to chunk, and times per token allow for that."
        )


def _about_caches(target: Target, workload: Workload, options: Options) -> Iterator[str]:
    if target.is_tandem:
        if options.use_caches or "cache_salt" in options.extra_body:
            yield "Requests could use the caches, because they had no unique cache_salt."
    elif workload.files or workload.prompt is not None:
        yield (
            "The server may have had your files or prompt in its caches. Generated media and "
            "random prompts are new in every request."
        )
    else:
        yield "Prompts and media are new to the server's caches, unless it has seen this --seed."
