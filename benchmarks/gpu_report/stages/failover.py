"""Kills one of two decoders. The answer must continue unchanged, and the decoder must restart."""

from benchmarks.common.served import Served
from benchmarks.gpu_report.drivers import server
from benchmarks.gpu_report.job import Run
from tandem import Logprob, Stream

_OPTIONS = {"ignore_eos": True, "temperature": 1, "seed": 7, "logprobs": True}


def main(run: Run) -> None:
    question = "What happens?", server.draw_clip(run)
    flags = server.SMALL_CACHE, "--deterministic", "--decoders=2"
    with server.served(run, *flags, kills=2) as (served, client):
        server.wait_until(lambda: served.counts() == (1, 2))
        # With no max_tokens, the answer is still running when the kill comes.
        with client.stream(*question, **_OPTIONS) as stream:
            tokens, before = _read_through_a_kill(served, stream, run.sizes.answer_tokens)
        undisturbed = client.ask(*question, **_OPTIONS, max_tokens=len(tokens), cache_salt="calm")
        expected = list(undisturbed.choices[0].logprobs)
        detail = f"{len(tokens)} tokens. The first decoder made {before} or fewer of them."
        run.check("The answer has the bits of one with no kill", tokens == expected, detail)

        server.wait_until(lambda: served.counts() == (1, 2))
        # Kill the older decoder too, so that only the restarted one can answer.
        served.replicas("decoder")[0].kill()
        again = client.ask(*question, **_OPTIONS, max_tokens=run.sizes.answer_tokens)
        is_same = list(again.choices[0].logprobs) == expected[: run.sizes.answer_tokens]
        run.check("The restarted decoder gives the same bits", is_same)


def _read_through_a_kill(served: Served, stream: Stream, more: int) -> tuple[list[Logprob], int]:
    """Kills the decoder in mid-answer, and reads `more` tokens from its replacement.

    Returns all tokens, and an upper bound on how many came from the killed decoder.
    """
    deltas = iter(stream)
    tokens = list(next(deltas).logprobs)
    [busy] = [d for d in served.replicas("decoder") if server.decoder_state(d).open_requests]
    busy.kill()
    server.wait_until(lambda: server.metrics_of(served)["tandem_gateway_failovers_total"])
    # After the failover, the gateway has forwarded all that the killed decoder sent.
    before = 1 + int(server.metrics_of(served)["tandem_gateway_between_tokens_seconds_count"])
    while len(tokens) < before + more:
        tokens += next(deltas).logprobs
    return tokens, before
