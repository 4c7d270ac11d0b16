"""Tandem through its HTTP gateway, beside transformers' generate in this process, taking turns.

Every round has words and pixels that neither has seen, so only the follow-up can use a cache.
Afterwards the KV cache is filled to the brim, and the server's peak memory is read (Linux only).
"""

import argparse
import base64
import io
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import torch
from PIL import Image

from benchmarks.served import Served, serving
from tandem.verify import models
from tandem.verify.processors import Processor
from tandem_core.checkpoint import DEFAULT_MODEL, Checkpoint

Message = dict[str, Any]

TEXT_TOKENS = 128
KV_CACHE_GB = 0.5
QUESTION = "Describe this image in detail."


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int
    first_token_s: float
    total_s: float


class Tandem:
    def __init__(self, served: Served) -> None:
        self.served = served
        self.http = httpx.Client(base_url=served.url, timeout=900, trust_env=False)

    def chat(self, messages: list[Message], tokens: int) -> Reply:
        body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        chunks, first_token_s, started = [], 0.0, time.perf_counter()
        with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    chunks.append(json.loads(line.removeprefix("data: ")))
                    if len(chunks) == 2:  # The first has only the role.
                        first_token_s = time.perf_counter() - started
        total_s, usage = time.perf_counter() - started, chunks.pop()["usage"]
        assert usage["completion_tokens"] == tokens
        text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        return Reply(text, usage["prompt_tokens"], first_token_s, total_s)

    def texts(self, prompts: list[str]) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as threads:
            list(threads.map(lambda prompt: self.chat([user(prompt)], TEXT_TOKENS), prompts))
        return time.perf_counter() - started


class Transformers:
    def __init__(self, model: Path, dtype: torch.dtype) -> None:
        self.model = models.load(Checkpoint(model), dtype)
        self.processor = Processor(Checkpoint(model)).transformers

    def generate(self, messages: list[Message], tokens: int, **media: Any) -> Reply:
        started = time.perf_counter()
        texts = [
            self.processor.apply_chat_template([message], add_generation_prompt=True)
            for message in messages
        ]
        inputs = self.processor(text=texts, padding=True, return_tensors="pt", **media)
        output = self.model.generate(
            **inputs.to(self.model.dtype), max_new_tokens=tokens, eos_token_id=None, use_cache=True
        )
        seconds, prompt_tokens = time.perf_counter() - started, inputs["input_ids"].shape[1]
        assert output.shape[1] == prompt_tokens + tokens
        return Reply("", prompt_tokens, seconds, seconds)

    def texts(self, prompts: list[str]) -> float:
        return self.generate([user(prompt) for prompt in prompts], TEXT_TOKENS).total_s

    def photo(self, jpeg: bytes, **options: Any) -> Reply:
        images = [[Image.open(io.BytesIO(jpeg))]]
        return self.generate([user(QUESTION, {"type": "image"})], 1, images=images, **options)


def user(text: str, *media: Message) -> Message:
    return {"role": "user", "content": [*media, {"type": "text", "text": text}]}


def stories(count: int) -> list[str]:
    numbers = random.sample(range(10**5, 10**6), count)
    return [f"Story {number}: write a long story about a lighthouse." for number in numbers]


def new_photo() -> bytes:
    """1024x768, which is 13 tiles. What it shows does not change the work."""
    blotches = Image.frombytes("RGB", (16, 12), random.randbytes(16 * 12 * 3))
    blotches.resize((1024, 768)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def best_dtypes(model: Path) -> dict[str, Transformers]:
    """For each kind of work, the precision in which transformers does it sooner.

    A photo is tried as one tile: without bf16 instructions, all 13 take minutes.
    """
    peers = [Transformers(model, dtype) for dtype in (torch.float32, torch.bfloat16)]
    samples = {
        "text": lambda peer: peer.texts(stories(1)),
        "texts": lambda peer: peer.texts(stories(8)),
        "photo": lambda peer: peer.photo(new_photo(), do_image_splitting=False).total_s,
    }
    return {
        work: min(peers, key=lambda peer: min(sample(peer) for _ in range(2)))
        for work, sample in samples.items()
    }


def one_round(tandem: Tandem, peers: dict[str, Transformers]) -> dict[str, tuple[float, float]]:
    seconds = {}
    for work, count in (("text", 1), ("texts", 8)):
        prompts = stories(count)
        theirs = peers[work].texts(prompts)
        time.sleep(0.5)  # torch's idle threads spin for a moment.
        seconds[work] = tandem.texts(prompts), theirs

    jpeg = new_photo()
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    messages = [user(QUESTION, {"type": "image_url", "image_url": url})]
    first = tandem.chat(messages, 24)
    messages += [{"role": "assistant", "content": first.text}, user("What colours do you see?")]
    seconds["follow-up"] = tandem.chat(messages, 1).first_token_s, first.first_token_s
    peer = peers["photo"].photo(jpeg)
    assert peer.prompt_tokens == first.prompt_tokens
    seconds["photo"] = first.first_token_s, peer.first_token_s
    return seconds


def report_speed(
    rounds: list[dict[str, tuple[float, float]]], peers: dict[str, Transformers]
) -> None:
    titles = {
        "text": f"Text, {TEXT_TOKENS} tokens",
        "texts": "8 texts at once",
        "photo": "Photo, first token",
        "follow-up": "Follow-up, first token",
    }
    print(f"\nMedians of {len(rounds)} rounds, and the range of the rounds' own ratios")
    for work, title in titles.items():
        ours, theirs = (statistics.median(r[work][side] for r in rounds) for side in (0, 1))
        ratios = [r[work][1] / r[work][0] for r in rounds]
        other = f"transformers in {peers[work].model.dtype}" if work in peers else "the first turn"
        print(
            f"{title:24}{ours:7.3f} s against {theirs:6.2f} s: {statistics.median(ratios):6.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f}) as fast as {other}"
        )


def report_memory(tandem: Tandem, model: Path) -> None:
    text = Checkpoint(model).config["text_config"]
    token_bytes = 4 * text["num_hidden_layers"] * text["num_key_value_heads"] * text["head_dim"]
    unfilled = KV_CACHE_GB * 1e9 / token_bytes
    while unfilled > 0:
        unfilled -= tandem.chat([user(" ".join(stories(30)))], 1).prompt_tokens - 32
    peaks = tandem.served.peak_gigabytes()
    listed = ", ".join(f"{name} {peak:.2f}" for name, peak in peaks.items())
    print(f"Peak resident GB, KV cache full: {listed}; {sum(peaks.values()):.2f} in all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model = Checkpoint.find(arguments.model).folder
    print(torch.cpu.get_capabilities().get("cpu_name"), f"with {torch.get_num_threads()} threads")
    peers = best_dtypes(model)
    with serving(model, f"--kv-cache-gb={KV_CACHE_GB}") as served:
        tandem = Tandem(served)
        tandem.texts(stories(8))
        report_speed([one_round(tandem, peers) for _ in range(arguments.rounds)], peers)
        report_memory(tandem, model)


if __name__ == "__main__":
    main()
