"""The conversations to compare, and what a server answers to each."""

import logging
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tandem.client.inputs import Message
from tandem.client.results import Logprob, MediaReport
from tandem.client.synchronous import Client
from tandem.verify import samples

TOP_TOKENS = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Served:
    name: str
    messages: Sequence[Message]  # Of text and paths.
    prompt_ids: Sequence[int]
    media: Sequence[MediaReport]
    answer: Sequence[Logprob]


def ask_all(
    client: Client, files: Sequence[Path], scratch: Path, *, max_tokens: int, num_frames: int
) -> list[Served]:
    """Media that `files` lacks is drawn into `scratch`."""
    kinds = {file: client.tokenize("?", file, num_frames=1).media[0].kind for file in files}
    images = [file for file in files if kinds[file] == "image"]
    videos = [file for file in files if kinds[file] == "video"] or [samples.draw_clip(scratch)]
    salt = secrets.token_hex(8)  # So that a running server computes it all afresh.
    served = []
    for name, messages in _conversations(images, samples.draw_images(scratch), videos):
        log.info("Asking the server: %s", name)
        prompt = client.tokenize(messages, num_frames=num_frames, cache_salt=salt)
        answer = client.ask(
            messages,
            num_frames=num_frames,
            max_tokens=max_tokens,
            ignore_eos=True,
            temperature=0,
            top_logprobs=TOP_TOKENS,
            cache_salt=salt,
        )
        scored = answer.choices[0].logprobs
        served.append(Served(name, messages, prompt.token_ids, answer.media, scored))
    return served


def _conversations(
    images: list[Path], drawn: list[Path], videos: list[Path]
) -> Iterator[tuple[str, list[Message]]]:
    first, second, *_ = *images, *drawn
    yield "text", [Message("user", "List 3 facts on the Moon (月球), starting in 1969.")]
    for image in images or [first]:
        yield f"image {image.name}", [_about(image)]
    yield "two images", [Message("user", "How does ", first, " differ from ", second, "?")]
    for video in videos:
        yield f"video {video.name}", [Message("user", video, "What happens in this video?")]
    reply = Message("assistant", "It is a picture.")
    yield "second turn", [_about(first), reply, Message("user", "Which colours does it have?")]


def _about(image: Path) -> Message:
    return Message("user", image, "Describe this image.")
