"""Sends the load to an OpenAI-compatible URL, with only the fields that its server accepts."""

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
from tandem_core.api import media_options
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Json
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE, MEDIA_KIND_VIDEO

# These servers accept ignore_eos. The names are the `owned_by` of their models.
_ACCEPT_IGNORE_EOS = ("vllm", "sglang", "llamacpp")
_MEDIA_KINDS = {"image": MEDIA_KIND_IMAGE, "video": MEDIA_KIND_VIDEO}
_MODELS_SHOWN = 5


@asynccontextmanager
async def target(sender: HttpSender, options: Options) -> AsyncIterator[Target]:
    async with sender:
        model = await _choose_model(sender)
        sender.model, owner = model["id"], model.get("owned_by")
        is_tandem = owner == "tandem"

        def fields() -> Json:
            base = _for_tandem(options) if is_tandem else _for_others(options, owner)
            return base | dict(options.extra_body)

        part_for = cache(partial(_content_part, options.media))  # Encodes each file only once.

        def prepare(request: Request) -> Send:
            parts = [*map(part_for, request.items), {"type": "text", "text": request.text}]
            # A text-only server may accept only a string as content.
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


async def _choose_model(sender: HttpSender) -> Json:
    try:
        models = await sender.models()
    except Failure as failure:
        # Not every server lists its models, and an API key may allow only completions.
        is_reachable = failure.cause not in ("no connection", "timeout")
        if sender.model and is_reachable:
            return {"id": sender.model}
        reason = str(failure).rstrip(".")
        message = f"Cannot list the models at {sender.url} ({failure.cause}): {reason}."
        if is_reachable:
            message += " Check --base-url and --api-key, or name the model with --model."
        raise StartupError(message) from None
    if sender.model:
        # A server may know a model by more names than it lists.
        unlisted = (models[0] if len(models) == 1 else {}) | {"id": sender.model}
        return next((model for model in models if model["id"] == sender.model), unlisted)
    if len(models) != 1:
        names = printable(", ".join(model["id"] for model in models[:_MODELS_SHOWN]))
        shown = f", such as {names}" if names else ""
        raise StartupError(
            f"{sender.url} lists {len(models)} models{shown}. Name one with --model."
        )
    return models[0]


def _for_tandem(options: Options) -> Json:
    fields = options.for_tandem() | {
        "return_token_ids": True,  # The ids count a chunk's tokens, including those with no text.
        "max_media_tokens": options.media.get("max_media_tokens"),
    }
    if background := options.media.get("background"):
        fields["media_io_kwargs"] = {"image": {"rgba_background_color": background}}
    return fields


def _for_others(options: Options, owner: object) -> Json:
    if unsupported := options.media.keys() - {"detail"}:  # OpenAI's API has only `detail`.
        flag = "--" + min(unsupported).replace("_", "-")
        raise StartupError(
            f"{flag} is Tandem's, and this server is not known to be Tandem. "
            "Give that server's own fields in --extra-body."
        )
    ignore_eos = owner in _ACCEPT_IGNORE_EOS if options.ignore_eos is None else options.ignore_eos
    return {"temperature": options.temperature, "ignore_eos": ignore_eos or None}


def _content_part(media: Mapping[str, Any], item: Item) -> Json:
    url = f"data:{item.mime_type};base64,{base64.b64encode(item.content).decode()}"
    for_kind = media_options.only_for(_MEDIA_KINDS[item.kind], media_options.from_names(media))
    for_kind.ClearField("background")  # It is sent in media_io_kwargs, as in vLLM.
    fields = {field.name: media[field.name] for field, _ in for_kind.ListFields()}
    return {"type": f"{item.kind}_url", f"{item.kind}_url": {"url": url, **fields}}
