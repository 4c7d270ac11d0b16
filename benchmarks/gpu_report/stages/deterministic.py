"""With --deterministic, an answer has the same bits alone, from the caches and under load."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from benchmarks.gpu_report.drivers import server
from benchmarks.gpu_report.job import Run
from tandem import Answer, Client

_CACHE = "--kv-cache-gb=3"  # Leaves room for the background answers to grow.


def main(run: Run) -> None:
    photo, clip = server.draw_photo(run, 0), server.draw_clip(run)
    with server.served(run, _CACHE, "--deterministic") as (served, client):
        questions = {
            "a long text": [server.prompt_of(client, run.sizes.context)],
            "a photo": ["What?", photo],
            "a video": ["What?", clip],
        }

        def ask_all(salt: str, at_once: int) -> list[Answer]:
            options = {"max_tokens": run.sizes.answer_tokens, "ignore_eos": True, "seed": 7}
            options |= {"temperature": 1, "top_logprobs": 5, "cache_salt": salt}
            with ThreadPoolExecutor(at_once) as threads:
                return list(threads.map(lambda q: client.ask(*q, **options), questions.values()))

        alone = ask_all("alone", at_once=1)
        cached = ask_all("alone", at_once=1)
        with _open_answers(client, run.sizes.load):
            loaded = ask_all("under load", at_once=len(questions))
            [decoder] = served.replicas("decoder")
            still_open = server.decoder_state(decoder).open_requests

    run.check("The load lasts", still_open >= run.sizes.load, f"{still_open} requests were open.")
    run.check("The second round uses the cache", cached[0].usage.cached_tokens > 0)
    for setting, answers in (("from the caches", cached), ("under load", loaded)):
        for name, expected, answer in zip(questions, alone, answers, strict=True):
            run.check(f"The bits for {name} are the same {setting}", *_same(expected, answer))


@contextmanager
def _open_answers(client: Client, count: int) -> Iterator[None]:
    """Keeps `count` endless answers running in the background."""
    with ExitStack() as stack:
        for number in range(count):
            stream = stack.enter_context(client.stream(f"Story {number}", ignore_eos=True))
            # Keep a reference, because a dropped iterator cancels its request.
            deltas = iter(stream)
            stack.callback(deltas.close)
            next(deltas)
        yield


def _same(expected: Answer, answer: Answer) -> tuple[bool, str]:
    pairs = zip(expected.choices[0].logprobs, answer.choices[0].logprobs, strict=True)
    for place, (wanted, got) in enumerate(pairs):
        if wanted != got:
            return False, f"Token {place} was {wanted.top} alone, and is now {got.top}."
    return True, ""
