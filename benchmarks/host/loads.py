"""Each load keeps the tiers in one steady state, and returns the figures measured in it."""

import asyncio
import io
import random
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import grpc

from benchmarks.host.clients import Request, over_grpc, over_http
from benchmarks.host.tiers import Counters, Tiers
from tests.support.messages import scene

Figures = dict[str, float]

_TIMEOUT_S = 300
_POLL_S = 0.02
_LONG_ANSWER = 12000
_PROMPTS_AT_ONCE = 6
_TEMPLATE_TOKENS = 40
_TOKEN_SIDE = 28


@dataclass(frozen=True)
class Size:
    context: int = 2300
    decode_steps: int = 120
    prompts: int = 32
    photos: int = 6
    photo_tokens: tuple[int, int] = (50, 46)


@dataclass
class Loads:
    tiers: Tiers
    words: list[str]
    size: Size
    profile: Path | None = None  # The next load writes its profile to files with this prefix.

    async def decode(self, batch: int, protocol: str) -> Figures:
        """The answers share most of their prompt, so that the prefix cache starts them quickly."""
        shared = self._text(self.size.context - self.size.decode_steps - _TEMPLATE_TOKENS)
        await self._answer(Request(shared, 1))
        received: Counter[str] = Counter()

        async def read(stream: AsyncIterator[str]) -> None:
            async with aclosing(stream):
                await anext(stream)
                received["answers"] += 1
                async for text in stream:
                    received["tokens"] += text.count(" ")
                    received["messages"] += 1
            raise RuntimeError("An answer ended before the measurement did.")

        async def receive(steps: int) -> None:
            tokens, last_step = received["tokens"] + steps * batch, self._decode_steps() + steps
            await _until(lambda: received["tokens"] >= tokens)
            # Those tokens may have been a backlog from earlier steps.
            await _until(lambda: self._decode_steps() >= last_step)

        async with (
            asyncio.timeout(_TIMEOUT_S),
            grpc.aio.insecure_channel(f"127.0.0.1:{self.tiers.grpc_port}") as channel,
            asyncio.TaskGroup() as group,
        ):
            send = partial(over_http, self.tiers.http_port)
            if protocol == "grpc":
                send = partial(over_grpc, channel)
            requests = [Request(shared + self._text(4), _LONG_ANSWER) for _ in range(batch)]
            readers = [group.create_task(read(send(request))) for request in requests]
            await _until(lambda: received["answers"] == batch)
            await receive(self.size.decode_steps // 8)
            received.clear()
            with self._measuring() as spent:
                await receive(self.size.decode_steps)
            tokens, messages = received["tokens"], received["messages"]
            for reader in readers:
                reader.cancel()
        await self._settle()

        decoder = spent["decoder"]
        rows = decoder["decode_rows"]
        if decoder["prefill_steps"] or rows != batch * decoder["decode_steps"]:
            raise RuntimeError(f"The steps did not all decode {batch} sequences: {dict(decoder)}")
        return {
            "engine": decoder["decode_engine_s"] / rows,
            "step": decoder["decode_engine_s"] / decoder["decode_steps"],
            "context": decoder["decode_context"] / rows,
            "loop": decoder["loop_s"] / rows,
            "idle": 1 - decoder["busy_s"] / decoder["clock_s"],
            "busy": decoder["busy_s"] / decoder["decode_steps"],
            "starved": decoder["engine_starved_s"] / decoder["clock_s"],
            "overhead": decoder["overhead_s"] / decoder["decode_steps"],
            "gateway": spent["gateway"]["process_s"] / tokens,
            "tokens_per_message": tokens / messages,
            "delivered": tokens / rows,
        }

    async def prefill(self) -> Figures:
        """New prompts are always waiting, and each answer decodes a few tokens beside them."""

        async def send(requests: list[Request]) -> None:
            while requests:
                await self._answer(requests.pop())

        async def send_all(count: int) -> None:
            words = self.size.context - _TEMPLATE_TOKENS
            requests = [Request(self._text(words), 3) for _ in range(count)]
            await asyncio.gather(*(send(requests) for _ in range(_PROMPTS_AT_ONCE)))

        await send_all(2)
        with self._measuring() as spent:
            await send_all(self.size.prompts)
        decoder = spent["decoder"]
        steps = decoder["prefill_steps"]
        return {
            "step": decoder["prefill_engine_s"] / steps,
            "forward": decoder["prefill_forward_s"] / steps,
            "loop": decoder["loop_s"] / steps,
            "idle": 1 - decoder["busy_s"] / decoder["clock_s"],
            "rows": decoder["prefill_rows"] / steps,
            "launches": decoder["prefill_launches"] / steps,
            "overhead": decoder["overhead_s"] / steps,
        }

    async def embeddings(self) -> Figures:
        """Sends new photos one at a time. Texts of the same length show what to subtract."""
        columns, rows = self.size.photo_tokens
        photos = [Request("", 1, _jpeg(columns, rows)) for _ in range(1 + self.size.photos)]
        texts = [Request(self._text(columns * rows), 1) for _ in photos]
        await self._answer(photos.pop())
        await self._answer(texts.pop())
        encoder_s = 0.0
        with self._measuring() as for_texts:
            for request in texts:
                await self._answer(request)
        with self._measuring() as for_photos:
            for request in photos:
                await self._answer(request)
                encoder = self.tiers.ask("counters")["encoder"]
                encoder_s += encoder["process_s"] - encoder["process_at_output_s"]
        with_photos, with_texts = (
            spent["decoder"]["process_s"] - spent["decoder"]["prefill_forward_s"]
            for spent in (for_photos, for_texts)
        )
        decoder_s = with_photos - with_texts
        megabytes = for_photos["encoder"]["embedding_bytes"] / 1e6
        return {
            "both": (encoder_s + decoder_s) / megabytes,
            "encoder": encoder_s / megabytes,
            "decoder": decoder_s / megabytes,
            "megabytes": megabytes / len(photos),
            "encoder_in_all": for_photos["encoder"]["process_s"] / len(photos),
        }

    def _text(self, tokens: int) -> str:
        return "".join(f" {word}" for word in random.choices(self.words, k=tokens))

    async def _answer(self, request: Request) -> None:
        async with asyncio.timeout(_TIMEOUT_S):
            text = "".join([part async for part in over_http(self.tiers.http_port, request)])
        if len(text.split()) != request.max_tokens:
            raise RuntimeError(f"An answer should have {request.max_tokens} words: {text!r}")

    async def _settle(self) -> None:
        """Waits until the cancelled answers have left the decoder."""
        steps = None
        async with asyncio.timeout(_TIMEOUT_S):
            while steps != (steps := self._decode_steps()):
                await asyncio.sleep(0.3)

    def _decode_steps(self) -> float:
        return self.tiers.ask("counters")["decoder"]["decode_steps"]

    @contextmanager
    def _measuring(self) -> Iterator[Counters]:
        """On exit, the yielded dict holds the increase of each counter."""
        spent: Counters = {}
        before = self.tiers.ask("clear")
        yield spent
        for tier, after in self.tiers.ask("counters").items():
            spent[tier] = defaultdict(float, {n: after[n] - before[tier][n] for n in after})
        if self.profile:
            self.tiers.ask("write", str(self.profile))


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(_POLL_S)


def _jpeg(columns: int, rows: int) -> bytes:
    file = io.BytesIO()
    scene(random.getrandbits(64), (columns * _TOKEN_SIDE, rows * _TOKEN_SIDE)).save(file, "JPEG")
    return file.getvalue()
