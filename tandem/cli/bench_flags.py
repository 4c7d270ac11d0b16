"""The flags of `tandem bench`. They have the names of `vllm bench serve`'s where possible."""

import math
import re
from pathlib import Path
from typing import Any

import click

from tandem import flags
from tandem.bench.workload.files import KINDS
from tandem_core.runtime.flags import AMOUNT, COUNT, SECONDS, SEED, Flag

_SIDES = range(16, 8192 + 1)


class _Mix(click.ParamType[Any]):
    name = "kind=share,..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        shares = {}
        for entry in value.split(","):
            kind, has_share, share = entry.strip().partition("=")
            if kind not in KINDS or kind in shares:
                self.fail("not text, image or video, or a mix such as text=3,image=1", param, ctx)
            shares[kind] = SECONDS.convert(share, param, ctx) if has_share else 1
        return shares


class _Size(click.ParamType[Any]):
    name = "wxh"

    def __init__(self, *, is_even: bool) -> None:
        self._is_even = is_even

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        match = re.fullmatch("([0-9]{1,9})[xX]([0-9]{1,9})", value)
        size = tuple(map(int, match.groups())) if match else ()
        if not size or any(side not in _SIDES for side in size):
            self.fail(f"not WIDTHxHEIGHT, each from {_SIDES[0]} to {_SIDES[-1]}", param, ctx)
        if self._is_even and any(side % 2 for side in size):
            self.fail("a video's sides must be even", param, ctx)
        return size


class _Rate(click.ParamType[Any]):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if click.FLOAT.convert(value, param, ctx) == math.inf:  # In vLLM, inf means no limit.
            return None
        return AMOUNT.convert(value, param, ctx)


class _Percentiles(click.ParamType[Any]):
    name = "numbers"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        ranks = {click.FLOAT.convert(rank, param, ctx) for rank in value.split(",")}
        if not all(0 <= rank <= 100 for rank in ranks):
            self.fail("not numbers from 0 to 100, such as 50,99.9", param, ctx)
        return sorted(ranks)


_PATH = click.Path(dir_okay=False, readable=False, path_type=Path)
LOAD = (
    Flag("num-prompts", COUNT, 16, "The number of requests to measure."),
    Flag("max-concurrency", COUNT, None, "Maximum requests in flight. Default: no limit."),
    Flag("request-rate", _Rate(), None, "Requests per second (Poisson). Default: all at once."),
    Flag("num-warmups", click.IntRange(0), 1, "Untimed requests of each kind, sent first."),
    Flag("timeout", SECONDS, 600, "Seconds after which a request counts as failed."),
)
CONTENT = (
    Flag("mix", _Mix(), None, "Request kinds, as in text=6,video=1. Default: from FILES, or text."),
    Flag("prompt", str, None, "One prompt for all requests, instead of random ones."),
    Flag("input-len", COUNT, 32, "Words in a random prompt. A word is about one token."),
    Flag("output-len", COUNT, 64, "Tokens in each answer."),
    Flag("images-per-prompt", COUNT, 1, "Images in each image request."),
    Flag("image-size", _Size(is_even=False), "1024x768", "The size of generated images."),
    Flag("video-size", _Size(is_even=True), "640x360", "The size of generated videos."),
    Flag("video-seconds", SECONDS, 4, "The length of generated videos."),
    Flag("seed", SEED, None, "Seeds the content and the arrival times. Default: random."),
    Flag("use-caches", bool, False, "Let requests hit Tandem's caches."),
    Flag("temperature", click.FloatRange(0, 2), 0, "Sampling temperature. 0 is greedy."),
    Flag("extra-body", flags.CHAT_TEMPLATE_KWARGS.type, None, "Fields to add, or null to drop."),
)
REPORT = (
    Flag("metric-percentiles", _Percentiles(), "50,90,99", "The percentiles to report."),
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
