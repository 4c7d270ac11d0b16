"""Checks that a whole server answers about text, images and a video as transformers does."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_report import plan
from benchmarks.gpu_report.drivers import server
from benchmarks.gpu_report.job import Run
from tandem import Client

_VERIFIED_CASE = re.compile(r"(.+?) +(\d+) +(\S+) +(\S+)  (ok|DIFFERS: .*)")


def main(run: Run) -> None:
    photo, clip = server.draw_photo(run, 0, run.sizes.clip), server.draw_clip(run)
    with server.served(run, server.SMALL_CACHE) as (served, client):
        with run.part("The sampler runs"):
            _check_sampling(run, client)
        with run.part("Many requests run at once"):
            _check_many(run, client, server.draw_photo(run, 1), clip)
        with run.part("tandem verify runs"):
            _verify(run, served.address, photo, clip)


def _check_sampling(run: Run, client: Client) -> None:
    def ask(**options):
        usual = {"max_tokens": run.sizes.answer_tokens, "ignore_eos": True, "top_logprobs": 5}
        return client.ask("Hi", **usual | options).choices[0]

    greedy = ask(temperature=0)
    are_best = all(step.token_id == step.top[0].token_id for step in greedy.logprobs)
    run.check("Greedy tokens are the likeliest", are_best)

    # At this temperature all tokens are about equally likely, so only top_k limits the draw.
    hot = {"temperature": 100, "top_k": 5, "top_p": 0.99}
    first, other = ask(**hot, seed=1), ask(**hot, seed=2)
    steps = (*first.logprobs, *other.logprobs)
    are_kept = all(step.token_id in {top.token_id for top in step.top} for step in steps)
    run.check("Draws stay within top_k", are_kept)
    run.check("Another seed draws other tokens", first.token_ids != other.token_ids)

    favoured = ask(
        temperature=0, logit_bias={7: 100}, repetition_penalty=1.1, frequency_penalty=0.1
    )
    run.check("logit_bias outweighs the penalties", set(favoured.token_ids) == {7})

    schema = {"name": "digit", "schema": {"enum": [1, 2]}}
    options = {"response_format": {"type": "json_schema", "json_schema": schema}, "max_tokens": 16}
    if run.model == plan.EXPERTS:  # With random weights, it would never stop thinking.
        options["chat_template_kwargs"] = {"enable_thinking": False}
    answer = client.ask("Hi", **options)
    run.check("An answer follows its schema", json.loads(answer.text) in (1, 2), answer.text)


def _check_many(run: Run, client: Client, photo: Path, clip: Path) -> None:
    """Sends prompts of many lengths, to reveal any kernel that the warm-up did not compile."""
    sizes = run.sizes
    lengths = [sizes.context >> halvings for halvings in range(sizes.load)]
    questions = [
        ("What?", photo),
        ("What?", clip),
        *([server.prompt_of(client, n)] for n in lengths),
    ]

    def ask(number: int) -> int:
        options = {"max_tokens": sizes.answer_tokens, "ignore_eos": True, "cache_salt": str(number)}
        return client.ask(*questions[number], **options).usage.completion_tokens

    with ThreadPoolExecutor(len(questions)) as threads:
        counts = list(threads.map(ask, range(len(questions))))
    if not run.is_dry_run:  # Send them one at a time too, so that each is a step of its own size.
        questions += [[server.prompt_of(client, n)] for n in lengths]
        counts += map(ask, range(len(counts), len(questions)))
    are_whole = set(counts) == {sizes.answer_tokens}
    run.check("A photo, a video and texts get whole answers", are_whole, f"{len(counts)} requests")


def _verify(run: Run, address: str, photo: Path, clip: Path) -> None:
    command = [sys.executable, "-m", "tandem", "verify", run.checkpoint, photo, clip]
    command += [f"--server={address}", f"--max-tokens={run.sizes.answer_tokens}"]
    command += [f"--num-frames={server.CLIP_FRAMES}"]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(result.stdout)
    cases = list(filter(None, map(_VERIFIED_CASE.fullmatch, result.stdout.splitlines())))
    for name, prompt, same, gap, outcome in (case.groups() for case in cases):
        cells = {"Prompt": int(prompt), "Same token": same, "Largest gap": gap, "Result": outcome}
        run.row("Beside transformers", f"{run.model}: {name}", cells)
    verdict = result.stdout.splitlines()[-1] if cases else "It printed no result. See the log."
    run.check("tandem verify passes", cases and result.returncode == 0, verdict)
