"""An OpenAI-compatible URL as a target, which is sent only what its server is known to take."""

import base64
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache, partial
from typing import Any

from tandem.batch.errors import printable
from tandem.bench.targets.base import Options, Send, Target
from tandem.bench.targets.http_sender import HttpSender
from tandem.bench.targets.reply import Failure
from tandem.bench.workload.files import Item
from tandem.bench.workload.requests import Request
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Json

# As each calls itself in a model's `owned_by`.
_TAKE_IGNORE_EOS = ("vllm", "sglang", "llamacpp")
_PIXELS = ("min_pixels", "max_pixels")
_IN_PARTS = {
    "image": ("detail", "min_dynamic_patch", "max_dynamic_patch", *_PIXELS),
    "video": ("num_frames", "fps", "max_frames", "start_s", "end_s", "sampling", *_PIXELS),
}
_MODELS_SHOWN = 5


@asynccontextmanager
async def target(sender: HttpSender, options: Options) -> AsyncIterator[Target]:
    async with sender:
        model = await _model_at(sender)
        sender.model, owner = model["id"], model.get("owned_by")
        is_tandem = owner == "tandem"

        def fields() -> Json:
            own = _for_tandem(options) if is_tandem else _for_others(options, owner)
            return own | dict(options.extra_body)

        part_for = cache(partial(_part, options.media))  # A file is encoded once for all.

        def prepare(request: Request) -> Send:
            parts = [*map(part_for, request.items), {"type": "text", "text": request.text}]
            # Servers for text alone may take nothing but a string.
            message = {"role": "user", "content": parts if request.items else request.text}
            return partial(sender.send, [message], options.output_len, fields())

        yield Target(
            address=str(sender.url).rstrip("/"),
            protocol="http",
            model=model["id"],
            is_tandem=is_tandem,
            ignores_eos=bool(fields().get("ignore_eos")),
            prepare=prepare,
        )


async def _model_at(sender: HttpSender) -> Json:
    try:
        models = await sender.models()
    except Failure as failure:
        # Not every server lists its models, and a key may be good for completions only.
        is_there = failure.cause not in ("no connection", "timeout")
        if sender.model and is_there:
            return {"id": sender.model}
        remedy = " Check --base-url and --api-key, or name the model with --model." * is_there
        raise StartupError(
            f"Cannot list the models at {sender.url} ({failure.cause}): "
            f"{str(failure).rstrip('.')}.{remedy}"
        ) from None
    if sender.model:
        # A server may know a model by more names than it lists.
        unlisted = (models[0] if len(models) == 1 else {}) | {"id": sender.model}
        return next((model for model in models if model["id"] == sender.model), unlisted)
    if len(models) != 1:
        names = printable(", ".join(model["id"] for model in models[:_MODELS_SHOWN]))
        raise StartupError(
            f"{sender.url} lists {len(models)} models{f', such as {names}' * bool(names)}. "
            "Name one with --model."
        )
    return models[0]


def _for_tandem(options: Options) -> Json:
    background = options.media.get("background")
    return options.for_tandem() | {
        "return_token_ids": True,  # They show tokens that have no text, and how many a chunk holds.
        "max_media_tokens": options.media.get("max_media_tokens"),
        "media_io_kwargs": background and {"image": {"rgba_background_color": background}},
    }


def _for_others(options: Options, owner: object) -> Json:
    for name in sorted(options.media.keys() - {"detail"}):
        raise StartupError(
            f"--{name.replace('_', '-')} is Tandem's, and this server is not known to be Tandem. "
            "Give that server's own fields in --extra-body."
        )
    ignore_eos = owner in _TAKE_IGNORE_EOS if options.ignore_eos is None else options.ignore_eos
    return {"temperature": options.temperature, "ignore_eos": ignore_eos or None}


def _part(media: Mapping[str, Any], item: Item) -> Json:
    url = f"data:{item.mime_type};base64,{base64.b64encode(item.content).decode()}"
    own = {name: media[name] for name in _IN_PARTS[item.kind] if name in media}
    return {"type": f"{item.kind}_url", f"{item.kind}_url": {"url": url, **own}}
