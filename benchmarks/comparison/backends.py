"""The backends: an OpenAI-compatible server, or a library's `generate` in a worker process."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.common.chats import Chat, about_photo, story_request, user
from tandem.bench.targets.http_sender import HttpSender

TIMEOUT_S = 1800


@dataclass(frozen=True)
class Outcome:
    """The result of chats that were sent at once: summed token counts, and the first one's text."""

    first_token_s: float
    total_s: float
    prompt_tokens: int
    answer_tokens: int
    text: str
    note: str = ""


@dataclass
class Server:
    name: str
    version: str
    sender: HttpSender
    is_tandem: bool
    cache_salt: str | None = None

    def fields(self, tokens: int) -> dict[str, Any]:
        """Request fields that forbid the end token. llama.cpp's ignore_eos means that."""
        fields = {"temperature": 0, "min_tokens": tokens}
        if self.is_tandem:
            return fields | {"return_token_ids": True, "cache_salt": self.cache_salt}
        return fields | {"ignore_eos": True}

    async def answer(self, chats: list[Chat], tokens: int) -> Outcome:
        sending = (self.sender.send(chat, tokens, self.fields(tokens)) for chat in chats)
        replies = await asyncio.gather(*sending)
        sent_at = min(reply.sent_at for reply in replies)
        cached = sum(reply.cached_tokens or 0 for reply in replies)
        return Outcome(
            first_token_s=min(reply.arrivals[0].at for reply in replies) - sent_at,
            total_s=max(reply.ended_at for reply in replies) - sent_at,
            prompt_tokens=sum(reply.prompt_tokens for reply in replies),
            answer_tokens=sum(reply.completion_tokens for reply in replies),
            text=replies[0].text,
            note=f"{cached} cached",
        )

    async def warm_up(self, *, tower: bool) -> None:
        await self.answer([[user(story_request())] for _ in range(8)], 8)
        await self.answer([[user(story_request())]], 8)
        if tower:  # The other servers cannot be asked for a single tile.
            await self.answer([about_photo(detail="low") if self.is_tandem else about_photo()], 2)


@dataclass
class Library:
    name: str
    version: str
    process: asyncio.subprocess.Process
    precisions: list[str]
    best_precision: dict[str, str] = field(default_factory=dict)  # For each kind of work.
    is_tandem = False

    async def answer(self, chats: list[Chat], tokens: int) -> Outcome:
        return await self._generate(self.best_precision[_kind_of(chats)], chats, tokens)

    async def warm_up(self, *, tower: bool) -> None:
        """Also finds the fastest precision for each kind of work.

        It uses one tile, because a whole photo in bfloat16 can take minutes on some CPUs.
        """
        cases = [([[user(story_request())] for _ in range(count)], 16) for count in (1, 8)]
        if tower:
            cases.append(([about_photo(detail="low")], 1))
        for chats, tokens in cases:
            seconds = {p: (await self._generate(p, chats, tokens)).total_s for p in self.precisions}
            close = [p for p in seconds if seconds[p] < 3 * min(seconds.values())]
            if len(close) > 1:  # The first try was cold, so it cannot decide between these.
                for precision in close:
                    again = await self._generate(precision, chats, tokens)
                    seconds[precision] = min(seconds[precision], again.total_s)
            self.best_precision[_kind_of(chats)] = min(seconds, key=seconds.__getitem__)

    async def _generate(self, precision: str, chats: list[Chat], tokens: int) -> Outcome:
        request = {"precision": precision, "chats": chats, "tokens": tokens}
        self.process.stdin.write(f"{json.dumps(request)}\n".encode())
        note = precision if len(self.precisions) > 1 else ""
        return Outcome(**await _reply_of(self.name, self.process), note=note)


Backend = Server | Library


@asynccontextmanager
async def server(name: str, version: str, url: str, *, is_tandem: bool) -> AsyncIterator[Server]:
    async with HttpSender(url, timeout_s=TIMEOUT_S) as sender:
        sender.model = (await sender.models())[0]["id"]
        yield Server(name, version, sender, is_tandem)


@asynccontextmanager
async def library(name: str, python: str | Path, folder: Path) -> AsyncIterator[Library]:
    process = await asyncio.create_subprocess_exec(
        python,
        Path(__file__).with_name("worker.py"),
        name.lower(),
        folder,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ
        | {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "TRANSFORMERS_VERBOSITY": "error",
        },
    )
    try:
        yield Library(name, process=process, **await _reply_of(name, process))
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _reply_of(name: str, process: asyncio.subprocess.Process) -> dict[str, Any]:
    if not (line := await asyncio.wait_for(process.stdout.readline(), TIMEOUT_S)):
        sys.exit(f"The worker for {name} has ended. Its error is above.")
    return json.loads(line)


def _kind_of(chats: list[Chat]) -> str:
    if len(chats[0][0]["content"]) > 1:
        return "media"
    return "text" if len(chats) == 1 else "texts"
