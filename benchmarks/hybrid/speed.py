"""Times saved states and decoding in Qwen3.5-0.8B's shape, through `tandem serve`.

Exits with 1 if a goal is missed.
"""

import argparse
import operator
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText
from transformers.utils import logging

from benchmarks.common.chats import Chat, about_photo, about_video, ask, story_request, user
from benchmarks.common.machine import machine
from benchmarks.common.rates import bandwidth_meter
from benchmarks.common.served import serving
from benchmarks.hybrid import checkpoint

DECODED_TOKENS, THEIR_TOKENS, FRAMES = 64, 10, 8
# Random weights write no text, so the earlier answer is given.
ANSWER = {"role": "assistant", "content": "A few coloured shapes lie on a plain, light background."}
QUESTION = "Which is the largest?"

FOLLOW_UP, SECOND_QUESTION = "Follow-up about a photo", "Second question about a video"
OVER_FLOOR, OVER_TRANSFORMERS = "Step, times the floor", "Step, speedup over transformers"
# For each figure with a goal: what summarises its rounds, and how that must compare with the goal.
GOALS = {
    f"{FOLLOW_UP}, times sooner": (statistics.median, operator.ge, 10),
    OVER_FLOOR: (statistics.median, operator.le, 1.5),
    OVER_TRANSFORMERS: (statistics.median, operator.ge, 2),
} | {
    f"{name}, {what}": (max, operator.le, 0)
    for name in (FOLLOW_UP, SECOND_QUESTION)
    for what in ("tower s", "media tokens computed")
}


def follow_up(chat: Chat) -> Chat:
    return [*chat, ANSWER, user(QUESTION)]


def second_question(chat: Chat) -> Chat:
    return [user(QUESTION, chat[0]["content"][0])]


def first_tokens(url: str, name: str, first: Chat, second: Chat, uncached: Chat) -> dict:
    """Times `second` after `first`, against `uncached`, which is like it but has other media."""
    ask(url, first, 1)
    warm, cold = ask(url, second, 1), ask(url, uncached, 1)
    assert warm.prompt_tokens == cold.prompt_tokens and cold.timings["tower_s"] > 0
    computed = warm.prompt_tokens - warm.cached_tokens
    figures = {
        "s": warm.first_token_s,
        "s with no cache": cold.first_token_s,
        "times sooner": cold.first_token_s / warm.first_token_s,
        "tower s": warm.timings.get("tower_s", 0),
        "tower s with no cache": cold.timings["tower_s"],
        "prompt tokens": warm.prompt_tokens,
        "tokens computed": computed,
        "media tokens computed": max(0, computed - ask(url, text_of(second), 1).prompt_tokens),
    }
    return {f"{name}, {title}": value for title, value in figures.items()}


def text_of(chat: Chat) -> Chat:
    return [user(chat[0]["content"][-1]["text"]), *chat[1:]]


def their_step_s(model: torch.nn.Module) -> float:
    times = []

    def note(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    lengths = {"min_new_tokens": THEIR_TOKENS, "max_new_tokens": THEIR_TOKENS}
    model.generate(torch.arange(40, 48)[None], do_sample=False, logits_processor=[note], **lengths)
    return (times[-1] - times[1]) / (len(times) - 2)


def steps(url: str, floor_s: float, theirs: dict[str, torch.nn.Module]) -> dict:
    ours_s = ask(url, [user(story_request())], DECODED_TOKENS).per_token_s
    their_s = {dtype: their_step_s(model) for dtype, model in theirs.items()}
    return (
        {"Step, ms": 1e3 * ours_s, "Step, ms at the floor": 1e3 * floor_s}
        | {f"Step, ms in transformers, {dtype}": 1e3 * s for dtype, s in their_s.items()}
        | {OVER_FLOOR: ours_s / floor_s, OVER_TRANSFORMERS: min(their_s.values()) / ours_s}
    )


def show(figures: dict[str, list[float]]) -> bool:
    """Prints each figure's median and range, and returns whether all goals are met."""
    met = {
        title: meets(summary(figures[title]), goal)
        for title, (summary, meets, goal) in GOALS.items()
    }
    for title, values in figures.items():
        line = (
            f"{title:54}{statistics.median(values):9.2f} ({min(values):.2f} to {max(values):.2f})"
        )
        if title in GOALS:
            line += f". Goal: {GOALS[title][2]:g}" + ("" if met[title] else ", MISSED")
        print(line)
    return all(met.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, figures = parser.parse_args().rounds, defaultdict(list)
    print(machine())
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint.write(folder := Path(scratch))
        meter, step_bytes = bandwidth_meter(), checkpoint.step_bytes(folder)
        load = AutoModelForImageTextToText.from_pretrained
        theirs = {dtype: load(folder, dtype=dtype) for dtype in ("float32", "bfloat16")}
        started_at = time.perf_counter()
        with serving(folder, "--log-level=error") as server:
            start_s, url = time.perf_counter() - started_at, server.url
            for _ in range(rounds):
                photo, other = about_photo(), about_photo()
                measured = first_tokens(url, FOLLOW_UP, photo, follow_up(photo), follow_up(other))
                video, other = about_video(FRAMES), about_video(FRAMES)
                chats = video, second_question(video), second_question(other)
                measured |= first_tokens(url, SECOND_QUESTION, *chats)
                measured |= steps(url, step_bytes / meter.best()[0], theirs)
                for title, value in measured.items():
                    figures[title].append(value)
            peaks = ", ".join(f"{n} {size:.2f}" for n, size in server.peak_gigabytes().items())
    print(f"The server started in {start_s:.1f} s. Peak memory in GB: {peaks}.")
    print(f"A step reads {step_bytes / 1e6:.0f} MB.")
    sys.exit(0 if show(figures) else 1)


if __name__ == "__main__":
    main()
