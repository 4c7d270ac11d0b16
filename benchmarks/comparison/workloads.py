"""The workloads. Each one draws its inputs once, and gives the same inputs to every backend."""

import asyncio
import secrets
import statistics
import sys
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import httpx

from benchmarks.common.chats import Chat, about_clip, about_photo, about_video, story_request, user
from benchmarks.comparison.backends import TIMEOUT_S, Backend, Outcome, Server
from benchmarks.floors import Work

PHOTO_TILES, VIDEO_FRAMES = 13, 8
CLIP_FRAMES, CLIP_SECONDS = 30, 60
TURN_TOKENS, MEDIA_TOKENS, TEXT_TOKENS = 24, 64, 128
FOLLOW_UPS = ("What colours do you see?", "Where was it taken?", "Give it a title.")
# The Pause workload cancels its answer, so this only has to outlast a photo's prefill.
ENDLESS_TOKENS = 7000
LEAD_TOKENS = 8

PHOTO = "Photo, first token"
FOLLOW_UP = "Follow-up, first token"
PHOTOS = f"4 photos at once, {MEDIA_TOKENS} tokens each"
VIDEO = f"{VIDEO_FRAMES}-frame video, {MEDIA_TOKENS} tokens"
CLIP = f"{CLIP_FRAMES} frames of the clip, {MEDIA_TOKENS} tokens"
TEXT = f"Text, {TEXT_TOKENS} tokens"
TEXTS = "8 texts at once"
PAUSE = "Longest pause while a photo arrives"

TANDEM, INT8, REUSE = "Tandem", "Tandem, int8", "Tandem, reuse_still"
# At least this many times as fast as the best peer.
SPEEDUP_GOALS = {
    (TEXT, TANDEM): 1.4,
    (TEXTS, TANDEM): 2.5,
    (PHOTO, TANDEM): 1.3,
    (PHOTO, INT8): 1.8,
    (PHOTOS, TANDEM): 1.3,
    (VIDEO, TANDEM): 1.3,
    (CLIP, REUSE): 3,
    (FOLLOW_UP, TANDEM): 3,
    (PAUSE, TANDEM): 10,
}
# At most this many times the floor.
FLOOR_GOALS = {(TEXT, TANDEM): 1.25} | {(row, TANDEM): 1.2 for row in (PHOTO, PHOTOS, VIDEO)}


@dataclass(frozen=True)
class Measurement:
    row: str
    seconds: float
    work: Work
    outcome: Outcome


@dataclass(frozen=True)
class Skipped:
    """A row of the table that a backend cannot run, and why."""

    row: str
    reason: str


Measurements = AsyncIterator[Measurement | Skipped]


class Photo:
    def __init__(self) -> None:
        self._chat = about_photo()

    async def run(self, backend: Backend) -> Measurements:
        chat, turn = self._chat, await _answer(backend, [self._chat], TURN_TOKENS)
        yield Measurement(PHOTO, turn.first_token_s, Work(PHOTO_TILES, turn.prompt_tokens), turn)
        if not isinstance(backend, Server):
            yield Skipped(FOLLOW_UP, "it keeps no cache between turns")
            return
        measurements = []
        for question in FOLLOW_UPS:
            chat = [*chat, {"role": "assistant", "content": turn.text.strip()}, user(question)]
            earlier, turn = turn, await _answer(backend, [chat], TURN_TOKENS)
            new_tokens = max(1, turn.prompt_tokens - earlier.prompt_tokens - TURN_TOKENS)
            work = Work(prompt_tokens=new_tokens)
            measurements.append(Measurement(FOLLOW_UP, turn.first_token_s, work, turn))
        # Report the median time with the last turn's token counts, so backends stay comparable.
        measurements.sort(key=lambda each: each.seconds)
        yield replace(measurements[len(measurements) // 2], outcome=turn)


class Photos:
    def __init__(self) -> None:
        self._chats = [about_photo() for _ in range(4)]

    async def run(self, backend: Backend) -> Measurements:
        outcome, count = await _answer(backend, self._chats, MEDIA_TOKENS), len(self._chats)
        work = Work(count * PHOTO_TILES, outcome.prompt_tokens, MEDIA_TOKENS - 1, count)
        yield Measurement(PHOTOS, outcome.total_s, work, outcome)


class Video:
    row, frames = VIDEO, VIDEO_FRAMES

    def __init__(self) -> None:
        self._chat = about_video(self.frames)

    async def run(self, backend: Backend) -> Measurements:
        if isinstance(backend, Server) and not backend.is_tandem:
            yield Skipped(self.row, "it cannot take a video as one tile for each frame")
            return
        outcome = await self._answer(backend)
        work = Work(self.frames, outcome.prompt_tokens, MEDIA_TOKENS - 1)
        yield Measurement(self.row, outcome.total_s, work, outcome)

    async def _answer(self, backend: Backend) -> Outcome:
        return await _answer(backend, [self._chat], MEDIA_TOKENS)


class Clip(Video):
    """The start of the user's own clip. The floor counts whole frames, also with reuse_still."""

    row, frames = CLIP, CLIP_FRAMES

    def __init__(self, file: Path) -> None:
        self._content = file.read_bytes()

    async def _answer(self, backend: Backend) -> Outcome:
        options = {"reuse_still": True} if backend.name == REUSE else {}
        chat = about_clip(self._content, num_frames=self.frames, end_s=CLIP_SECONDS, **options)
        if isinstance(backend, Server):  # Every round has the same pixels.
            backend = replace(backend, cache_salt=secrets.token_hex())
        return await _answer(backend, [chat], MEDIA_TOKENS)


class Text:
    row, count = TEXT, 1

    def __init__(self) -> None:
        self._chats = [[user(story_request())] for _ in range(self.count)]

    async def run(self, backend: Backend) -> Measurements:
        outcome = await _answer(backend, self._chats, TEXT_TOKENS)
        work = Work(steps=TEXT_TOKENS, batch=self.count)
        yield Measurement(self.row, outcome.total_s, work, outcome)


class Texts(Text):
    row, count = TEXTS, 8


class Pause:
    """The longest gap in a streaming answer, while the server takes in another request's photo."""

    def __init__(self) -> None:
        self._story, self._photo = [user(story_request())], about_photo()

    async def run(self, backend: Backend) -> Measurements:
        if not isinstance(backend, Server):
            yield Skipped(PAUSE, "it takes no request while it answers another")
            return
        times, photo_task, photo_is_done = [], None, False
        async with aclosing(_chunk_times(backend, self._story)) as chunk_times:
            async for at in chunk_times:
                times.append(at)
                if len(times) == LEAD_TOKENS:
                    photo_task = asyncio.create_task(_answer(backend, [self._photo], 1))
                if photo_task is not None and photo_task.done():
                    photo_is_done = True
                    break
        if not photo_is_done:
            sys.exit(
                f"{backend.name}'s answer ended after {len(times)} chunks, before the photo ran. "
                f"Give each of its requests room for {ENDLESS_TOKENS} tokens."
            )
        pauses = [later - earlier for earlier, later in pairwise(times[LEAD_TOKENS - 1 :])]
        outcome = photo_task.result()
        note = (
            f"{len(pauses)} chunks meanwhile, {statistics.median(pauses):.3f} s apart in the "
            f"median; the photo took {outcome.first_token_s:.1f} s"
        )
        yield Measurement(PAUSE, max(pauses), Work(steps=1), replace(outcome, note=note))


WORKLOADS = {
    workload.__name__.lower(): workload
    for workload in (Text, Texts, Photo, Video, Clip, Pause, Photos)
}


async def _answer(backend: Backend, chats: list[Chat], tokens: int) -> Outcome:
    outcome = await backend.answer(chats, tokens)
    if outcome.answer_tokens != tokens * len(chats):
        sys.exit(f"{backend.name} gave {outcome.answer_tokens} tokens for {tokens * len(chats)}.")
    return outcome


async def _chunk_times(server: Server, chat: Chat) -> AsyncIterator[float]:
    """Yields each chunk's arrival time. HttpSender cannot stop in the middle of an answer."""
    body = {"model": server.sender.model, "messages": chat, "max_tokens": ENDLESS_TOKENS}
    body |= {"stream": True, **server.fields(ENDLESS_TOKENS)}
    async with (
        httpx.AsyncClient(base_url=server.sender.url, timeout=TIMEOUT_S, trust_env=False) as http,
        http.stream("POST", "chat/completions", json=body) as stream,
    ):
        async for line in stream.raise_for_status().aiter_lines():
            if line.startswith("data: {"):
                yield time.perf_counter()
