"""The workloads. A heat draws its inputs once, and then gives each racer the same."""

import asyncio
import statistics
import sys
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import pairwise

import httpx

from benchmarks.common.chats import Chat, about_photo, about_video, story_request, user
from benchmarks.comparison.backends import TIMEOUT_S, Outcome, Racer, Server
from benchmarks.floors import Work

PHOTO_TILES, VIDEO_FRAMES = 13, 8
TURN_TOKENS, MEDIA_TOKENS, TEXT_TOKENS = 24, 64, 128
FOLLOW_UPS = ("What colours do you see?", "Where was it taken?", "Give it a title.")
# The answer beside a photo is hung up on, so this only has to be enough.
ENDLESS_TOKENS = 7000
LEAD_TOKENS = 8

PHOTO = "Photo, first token"
FOLLOW_UP = "Follow-up, first token"
PHOTOS = f"4 photos at once, {MEDIA_TOKENS} tokens each"
VIDEO = f"{VIDEO_FRAMES}-frame video, {MEDIA_TOKENS} tokens"
TEXT = f"Text, {TEXT_TOKENS} tokens"
TEXTS = "8 texts at once"
PAUSE = "Longest pause while a photo arrives"


@dataclass(frozen=True)
class Lap:
    row: str
    seconds: float
    work: Work
    outcome: Outcome


@dataclass(frozen=True)
class Absence:
    """Why a racer cannot be given a row's work."""

    row: str
    reason: str


Results = AsyncIterator[Lap | Absence]


class Photo:
    def __init__(self) -> None:
        self._chat = about_photo()

    async def run(self, racer: Racer) -> Results:
        chat, turn = self._chat, await _answer(racer, [self._chat], TURN_TOKENS)
        yield Lap(PHOTO, turn.first_token_s, Work(PHOTO_TILES, turn.prompt_tokens), turn)
        if not isinstance(racer, Server):
            yield Absence(FOLLOW_UP, "it keeps no cache between turns")
            return
        laps = []
        for question in FOLLOW_UPS:
            chat = [*chat, {"role": "assistant", "content": turn.text.strip()}, user(question)]
            earlier, turn = turn, await _answer(racer, [chat], TURN_TOKENS)
            new_tokens = max(1, turn.prompt_tokens - earlier.prompt_tokens - TURN_TOKENS)
            laps.append(Lap(FOLLOW_UP, turn.first_token_s, Work(prompt_tokens=new_tokens), turn))
        # With the last turn's counts, so that every racer's are of the same turn.
        yield replace(sorted(laps, key=lambda lap: lap.seconds)[len(laps) // 2], outcome=turn)


class Photos:
    def __init__(self) -> None:
        self._chats = [about_photo() for _ in range(4)]

    async def run(self, racer: Racer) -> Results:
        outcome, count = await _answer(racer, self._chats, MEDIA_TOKENS), len(self._chats)
        work = Work(count * PHOTO_TILES, outcome.prompt_tokens, MEDIA_TOKENS - 1, count)
        yield Lap(PHOTOS, outcome.total_s, work, outcome)


class Video:
    def __init__(self) -> None:
        self._chat = about_video(VIDEO_FRAMES)

    async def run(self, racer: Racer) -> Results:
        if isinstance(racer, Server) and not racer.is_tandem:
            yield Absence(VIDEO, "it makes two tiles or more of each frame, which is other work")
            return
        outcome = await _answer(racer, [self._chat], MEDIA_TOKENS)
        work = Work(VIDEO_FRAMES, outcome.prompt_tokens, MEDIA_TOKENS - 1)
        yield Lap(VIDEO, outcome.total_s, work, outcome)


class Text:
    row, count = TEXT, 1

    def __init__(self) -> None:
        self._chats = [[user(story_request())] for _ in range(self.count)]

    async def run(self, racer: Racer) -> Results:
        outcome = await _answer(racer, self._chats, TEXT_TOKENS)
        yield Lap(self.row, outcome.total_s, Work(steps=TEXT_TOKENS, batch=self.count), outcome)


class Texts(Text):
    row, count = TEXTS, 8


class Pause:
    """One answer streams from before a photo is sent until after the photo's first token."""

    def __init__(self) -> None:
        self._story, self._photo = [user(story_request())], about_photo()

    async def run(self, racer: Racer) -> Results:
        if not isinstance(racer, Server):
            yield Absence(PAUSE, "it takes no request while it answers another")
            return
        times, intake, outlasted = [], None, False
        async with aclosing(_chunk_times(racer, self._story)) as chunk_times:
            async for at in chunk_times:
                times.append(at)
                if len(times) == LEAD_TOKENS:
                    intake = asyncio.create_task(_answer(racer, [self._photo], 1))
                if outlasted := intake is not None and intake.done():
                    break
        if not outlasted:
            sys.exit(
                f"{racer.name}'s answer ended after {len(times)} chunks, before the photo was in. "
                f"Give each of its requests room for {ENDLESS_TOKENS} tokens."
            )
        pauses = [later - earlier for earlier, later in pairwise(times[LEAD_TOKENS - 1 :])]
        outcome = intake.result()
        note = (
            f"{len(pauses)} chunks meanwhile, {statistics.median(pauses):.3f} s apart in the "
            f"median; the photo took {outcome.first_token_s:.1f} s"
        )
        yield Lap(PAUSE, max(pauses), Work(steps=1), replace(outcome, note=note))


HEATS = {heat.__name__.lower(): heat for heat in (Text, Texts, Photo, Video, Pause, Photos)}


async def _answer(racer: Racer, chats: list[Chat], tokens: int) -> Outcome:
    outcome = await racer.answer(chats, tokens)
    if outcome.answer_tokens != tokens * len(chats):
        sys.exit(f"{racer.name} gave {outcome.answer_tokens} tokens for {tokens * len(chats)}.")
    return outcome


async def _chunk_times(server: Server, chat: Chat) -> AsyncIterator[float]:
    """HttpSender gives only whole answers, and this one is cut short."""
    body = {"model": server.sender.model, "messages": chat, "max_tokens": ENDLESS_TOKENS}
    body |= {"stream": True, **server.fields(ENDLESS_TOKENS)}
    async with (
        httpx.AsyncClient(base_url=server.sender.url, timeout=TIMEOUT_S, trust_env=False) as http,
        http.stream("POST", "chat/completions", json=body) as stream,
    ):
        async for line in stream.raise_for_status().aiter_lines():
            if line.startswith("data: {"):
                yield time.perf_counter()
