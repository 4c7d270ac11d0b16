"""Runs a library's `generate` in its own process. Requests and replies are lines of JSON.

    python worker.py transformers|openvino FOLDER

OpenVINO runs in an environment without Tandem, so each library is imported only when needed.
"""

import base64
import io
import json
import os
import sys
import time
from datetime import timedelta
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import av
import torch
from num2words import num2words
from PIL import Image

Json = dict[str, Any]


def load_transformers(folder: Path) -> tuple[Any, Json, list[str]]:
    """Returns the processor, the model in each precision, and the packages to report."""
    from tandem.verify import models
    from tandem.verify.processors import Processor
    from tandem_core.model.checkpoint import Checkpoint

    checkpoint = Checkpoint(folder)
    loaded = {n: models.load(checkpoint, getattr(torch, n)) for n in ("float32", "bfloat16")}
    return Processor(checkpoint).transformers, loaded, ["transformers", "torch"]


def load_openvino(folder: Path) -> tuple[Any, Json, list[str]]:
    from optimum.intel import OVModelForVisualCausalLM
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(folder, padding_side="left", use_fast=True)
    model = OVModelForVisualCausalLM.from_pretrained(str(folder), device="CPU")
    return processor, {"its own choice": model}, ["openvino", "optimum-intel", "transformers"]


class TokenTimer:
    """A streamer that records times. `generate` passes it the prompt, then each step's tokens."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.times_s: list[float] = []

    def put(self, _: object) -> None:
        self.times_s.append(time.perf_counter() - self._started)

    def end(self) -> None:
        pass


def answer(processor: Any, model: Any, chats: list[list[Json]], tokens: int) -> Json:
    """Runs the chats as one batch. Each has one turn, with at most one image or video."""
    timer, texts, pictures, splits = TokenTimer(), [], [], True
    for [message] in chats:
        *media, question = message["content"]
        parts = []
        for item in media:
            options = item[item["type"]]
            file = io.BytesIO(base64.b64decode(options["url"].partition(",")[2]))
            if item["type"] == "video_url":
                video_text, frames = sample_video(file, options["num_frames"], options.get("end_s"))
                parts, splits = [{"type": "text", "text": video_text}], False
                pictures.append(frames)
            else:
                parts, splits = [{"type": "image"}], options.get("detail") != "low"
                pictures.append([Image.open(file)])
        turn = {"role": "user", "content": [*parts, question]}
        texts.append(processor.apply_chat_template([turn], add_generation_prompt=True))
    # transformers 4 ignores this as an argument.
    processor.image_processor.do_image_splitting = splits
    inputs = processor(text=texts, images=pictures or None, padding=True, return_tensors="pt")
    output = model.generate(
        **inputs,
        max_new_tokens=tokens,
        min_new_tokens=tokens,
        do_sample=False,
        use_cache=True,
        streamer=timer,
    )
    answers = output[:, inputs["input_ids"].shape[1] :]
    return {
        "first_token_s": timer.times_s[1],
        "total_s": timer.times_s[-1],
        "prompt_tokens": int(inputs["attention_mask"].sum()),
        "answer_tokens": answers.numel(),
        "text": processor.decode(answers[0], skip_special_tokens=True),
    }


def sample_video(file: io.BytesIO, count: int, end_s: int | None) -> tuple[str, list[Image.Image]]:
    """Returns SmolVLM's prompt text for a video, and the frames that Tandem would sample."""
    with av.open(file) as source:
        [stream] = source.streams.video
        stream.thread_type = "AUTO"
        total = min(stream.frames, int(end_s * stream.average_rate)) if end_s else stream.frames
        wanted = {int((index + 0.5) / count * total) for index in range(count)}
        decoded = islice(source.decode(stream), max(wanted) + 1)
        chosen = [frame for number, frame in enumerate(decoded) if number in wanted]
        duration = timedelta(seconds=int(stream.frames / stream.average_rate))
    opening = (
        f"You are provided the following series of {num2words(count)} frames "
        f"from a {duration} [H:MM:SS] video.\n"
    )
    lines = "".join(f"\nFrame from 00:{int(frame.time):02}:<image>" for frame in chosen)
    return f"{opening}{lines}\n\n", [frame.to_image() for frame in chosen]


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Keep what the libraries print out of the replies.
    load = {"transformers": load_transformers, "openvino": load_openvino}[sys.argv[1]]
    processor, models, packages = load(Path(sys.argv[2]))
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(json.dumps({"version": versions, "precisions": list(models)}), file=replies)
    for request in map(json.loads, sys.stdin):
        model = models[request.pop("precision")]
        print(json.dumps(answer(processor, model, **request)), file=replies)


if __name__ == "__main__":
    main()
