"""Builds random prompts that miss every cache, and asks for answers of an exact length."""

import asyncio
import base64
import io
import random
from typing import Any

from tandem.bench.targets.http_sender import HttpSender
from tandem.bench.targets.reply import Reply
from tests.support.media.drawing import film
from tests.support.messages import scene

Message = dict[str, Any]
Chat = list[Message]

# With return_token_ids, tokens that have no text are streamed and timed too.
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
PHOTO_SIZE = (1024, 768)
VIDEO_SIZE, VIDEO_SECONDS, VIDEO_RATE = (640, 360), 8, 15


def user(text: str, *media: Message) -> Message:
    return {"role": "user", "content": [*media, {"type": "text", "text": text}]}


def story_request() -> str:
    return f"Story {random.randrange(10**5, 10**6)}: write a long story about a lighthouse."


def about_photo(**options: Any) -> Chat:
    """A chat about a random photo. The photo's content does not change the amount of work."""
    file = io.BytesIO()
    scene(random.getrandbits(64), PHOTO_SIZE).save(file, "JPEG", quality=90)
    photo = {"url": _data_url("image/jpeg", file.getvalue()), **options}
    return [user("Describe this image in detail.", {"type": "image_url", "image_url": photo})]


def about_video(frames: int) -> Chat:
    shots = [scene(random.getrandbits(64), VIDEO_SIZE) for _ in range(VIDEO_SECONDS)]
    clip = film([shot for shot in shots for _ in range(VIDEO_RATE)], rate=VIDEO_RATE)
    return about_clip(clip, num_frames=frames)


def about_clip(content: bytes, **options: Any) -> Chat:
    video = {"url": _data_url("video/mp4", content), **options}
    return [user("Describe this video in detail.", {"type": "video_url", "video_url": video})]


def ask(url: str, chat: Chat, tokens: int) -> Reply:
    """Sends one chat to Tandem, on a new connection."""

    async def send() -> Reply:
        async with HttpSender(url, timeout_s=900) as sender:
            return await sender.send(chat, tokens, GREEDY)

    reply = asyncio.run(send())
    assert reply.completion_tokens == tokens
    return reply


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
