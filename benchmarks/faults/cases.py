"""Mixed requests. Sending one returns its tokens, or a string that names its error."""

import itertools
import json
from dataclasses import dataclass
from typing import Any

import httpx

import tandem
from tests.support.media.drawing import encoded
from tests.support.messages import clip, data_url, scene


@dataclass(frozen=True)
class Case:
    kind: str
    prompt: str
    media: bytes | None
    options: dict[str, Any]


def cases(count: int) -> list[Case]:
    def media(kind: str, seed: int) -> bytes | None:
        if kind == "video":
            return clip(seed)
        picture = encoded(scene(seed), "JPEG")
        return {"image": picture, "bad file": picture[:900], "text": None}[kind]

    kinds = itertools.cycle(["video"] * 4 + ["image"] * 3 + ["text"] * 2 + ["bad file"])
    made = []
    for seed, kind in zip(range(count), kinds, strict=False):
        options = {"max_tokens": 8 + seed * 7 % 48, "ignore_eos": True}
        if seed % 2:
            options |= {"temperature": 1, "seed": seed, "frequency_penalty": 1}
        made.append(Case(kind, f"Describe picture {seed}.", media(kind, seed), options))
    return made


async def over_grpc(case: Case, salt: str, client: tandem.AsyncClient) -> object:
    media = [case.media] if case.media else []
    try:
        answer = await client.ask(
            case.prompt, *media, num_frames=8, cache_salt=salt, **case.options
        )
    except tandem.TandemError as error:
        return _code_of(error.code, str(error))
    return list(answer.choices[0].token_ids)


async def over_http(case: Case, salt: str, http: httpx.AsyncClient) -> object:
    file = {"file_data": data_url(case.media or b""), "num_frames": 8}
    parts = [{"type": "file", "file": file}] if case.media else []
    parts.append({"type": "text", "text": case.prompt})
    body = {"messages": [{"role": "user", "content": parts}], "cache_salt": salt}
    body |= case.options | {"stream": True, "return_token_ids": True}
    tokens = []
    async with http.stream("POST", "/v1/chat/completions", json=body) as response:
        async for line in response.aiter_lines():
            text = line.removeprefix("data: ")
            if text.startswith("{"):
                chunk = json.loads(text)
                if error := chunk.get("error"):
                    return _code_of(error["code"], error["message"])
                tokens += chunk["choices"][0]["token_ids"]
    return tokens


def _code_of(code: str, message: str) -> str:
    return code if code in ("invalid_media", "overloaded") else f"{code}: {message}"
