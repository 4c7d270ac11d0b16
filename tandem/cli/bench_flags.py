"""The flags of `tandem bench`. They have the names of `vllm bench serve`'s where possible."""

import math
import re
from pathlib import Path

import click

from tandem import flags
from tandem.bench.workload.files import KINDS
from tandem_core.runtime.flags import AMOUNT, COUNT, SECONDS, SEED, Flag

_SIDES = range(16, 8192 + 1)


# click shows the name of a flag's parser in --help, and reports its ValueError as a usage error.
def mix(value: str) -> dict[str, float]:
    shares: dict[str, float] = {}
    for entry in value.split(","):
        kind, has_share, share = entry.strip().partition("=")
        if kind not in KINDS or kind in shares:
            raise ValueError("not text, image or video, or a mix such as text=3,image=1")
        shares[kind] = SECONDS(share) if has_share else 1
    return shares


def size(value: str) -> tuple[int, ...]:
    match = re.fullmatch("([0-9]{1,9})[xX]([0-9]{1,9})", value)
    sides = tuple(map(int, match.groups())) if match else ()
    if not sides or any(side not in _SIDES for side in sides):
        raise ValueError(f"not WIDTHxHEIGHT, each from {_SIDES[0]} to {_SIDES[-1]}")
    return sides


def even_size(value: str) -> tuple[int, ...]:
    if any(side % 2 for side in size(value)):
        raise ValueError("a video's sides must be even")
    return size(value)


def rate(value: str) -> float | None:
    return None if click.FLOAT(value) == math.inf else AMOUNT(value)  # In vLLM, inf is no limit.


def percentiles(value: str) -> list[float]:
    ranks = {click.FLOAT(rank) for rank in value.split(",")}
    if not all(0 <= rank <= 100 for rank in ranks):
        raise ValueError("not numbers from 0 to 100, such as 50,99.9")
    return sorted(ranks)


_PATH = click.Path(dir_okay=False, readable=False, path_type=Path)
LOAD = (
    Flag("num-prompts", COUNT, 16, "The number of requests to measure."),
    Flag("max-concurrency", COUNT, None, "Maximum requests in flight. Default: no limit."),
    Flag("request-rate", rate, None, "Requests per second (Poisson). Default: all at once."),
    Flag("num-warmups", click.IntRange(0), 1, "Untimed requests of each kind, sent first."),
    Flag("timeout", SECONDS, 600, "Seconds after which a request counts as failed."),
)
CONTENT = (
    Flag("mix", mix, None, "Request kinds, as in text=6,video=1. Default: from FILES, or text."),
    Flag("prompt", str, None, "One prompt for all requests, instead of random ones."),
    Flag("input-len", COUNT, 32, "Words in a random prompt. A word is about one token."),
    Flag("output-len", COUNT, 64, "Tokens in each answer."),
    Flag("images-per-prompt", COUNT, 1, "Images in each image request."),
    Flag("image-size", size, "1024x768", "WIDTHxHEIGHT of generated images."),
    Flag("video-size", even_size, "640x360", "WIDTHxHEIGHT of generated videos."),
    Flag("video-seconds", SECONDS, 4, "The length of generated videos."),
    Flag("seed", SEED, None, "Seeds the content and the arrival times. Default: random."),
    Flag("use-caches", bool, False, "Let requests hit Tandem's caches."),
    Flag("temperature", click.FloatRange(0, 2), 0, "Sampling temperature. 0 is greedy."),
    Flag("extra-body", flags.CHAT_TEMPLATE_KWARGS.type, None, "Fields to add, or null to drop."),
)
REPORT = (
    Flag("metric-percentiles", percentiles, "50,90,99", "The percentiles to report."),
    Flag("json", bool, False, "Print JSON instead of the table."),
    Flag("result-filename", _PATH, None, "Write the results to this JSON file."),
    Flag("plot", _PATH, None, "Plot the run in this .png, .svg or .pdf. Needs matplotlib."),
)
BASE_URL = Flag("base-url", str, None, "An OpenAI-compatible server's URL, instead of --server.")
ignore_eos_option = click.option(
    "--ignore-eos/--no-ignore-eos",
    default=None,
    envvar="TANDEM_IGNORE_EOS",
    help="Generate exactly --output-len tokens. On by default for servers known to accept it.",
)
