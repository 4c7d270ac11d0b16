"""The test conversations, and the server's answer to each."""

import logging
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tandem.client.inputs import Message
from tandem.client.results import Logprob, MediaReport
from tandem.client.synchronous import Client
from tandem.verify import media, samples

TOP_TOKENS = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ServedCase:
    name: str
    messages: Sequence[Message]  # Their parts are strings and file paths.
    prompt_ids: Sequence[int]
    media: Sequence[MediaReport]
    answer: Sequence[Logprob]


def ask_all(
    client: Client, files: Sequence[Path], scratch: Path, max_tokens: int, num_frames: int
) -> list[ServedCase]:
    """If `files` has too few images or no video, samples are drawn in the folder `scratch`."""
    kinds = {file: client.tokenize("?", file, num_frames=1).media[0].kind for file in files}
    images = [media.plain_copy(file, scratch) for file in files if kinds[file] == "image"]
    videos = [file for file in files if kinds[file] == "video"] or [samples.draw_clip(scratch)]
    salt = secrets.token_hex(8)  # A new salt keeps a running server from using its caches.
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
        logprobs = answer.choices[0].logprobs
        served.append(ServedCase(name, messages, prompt.token_ids, answer.media, logprobs))
    return served


def _conversations(
    images: list[Path], drawn: list[Path], videos: list[Path]
) -> Iterator[tuple[str, list[Message]]]:
    first, second = (images + drawn)[:2]
    yield "text", [Message("user", "List 3 facts on the Moon (月球), starting in 1969.")]
    for image in images or [first]:
        yield f"image {image.name}", [_describe(image)]
    yield "two images", [Message("user", "How does ", first, " differ from ", second, "?")]
    for video in videos:
        yield f"video {video.name}", [Message("user", video, "What happens in this video?")]
    reply = Message("assistant", "It is a picture.")
    yield "second turn", [_describe(first), reply, Message("user", "Which colours does it have?")]


def _describe(image: Path) -> Message:
    return Message("user", image, "Describe this image.")
