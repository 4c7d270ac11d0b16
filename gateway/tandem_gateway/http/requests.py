"""An OpenAI-style body as the contract's Completion."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from tandem_core import media_options
from tandem_core.errors import InvalidRequest, naming
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1 import media_pb2
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_gateway.http import data_urls, schema

_SAME_IN_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "stop_token_ids"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "ignore_eos"),
}
_PART_TYPES = ("text", "image_url", "video_url")


def completion_of(body: schema.ChatBody) -> pb.Completion:
    completion = media_settings_of(body)
    completion.MergeFrom(
        pb.Completion(
            model=body.model,
            sampling=_sampling(body),
            stop=body.stop,
            skip_special_tokens=body.skip_special_tokens,
            cache_salt=body.cache_salt,
            return_token_ids=body.return_token_ids,
        )
    )
    for turn, message in enumerate(body.messages):
        parts = completion.messages.add(role=message.role).parts
        for place, part in enumerate(message.content):
            if isinstance(part, schema.TextPart):
                parts.add(text=part.text)
            else:
                _fill(parts.add().media, part, f"messages[{turn}].content[{place}]")
    return completion


def media_settings_of(settings: schema.MediaSettings) -> pb.Completion:
    io, processor = settings.media_io_kwargs, settings.mm_processor_kwargs
    flat = _options(processor)
    image_layers = [
        media_options.only_for(media_pb2.MEDIA_KIND_IMAGE, flat),
        _options(processor.images_kwargs),
        media_options.from_names({"background": io.image.rgba_background_color}),
    ]

    video = media_options.layered([flat, _options(processor.videos_kwargs)])
    for name, value in io.video.model_dump(exclude_none=True).items():
        if video.HasField(name) and getattr(video, name) != value:  # type: ignore[arg-type]
            raise InvalidRequest(
                f"{name} is {value:g} in media_io_kwargs, but {getattr(video, name):g} in "
                "mm_processor_kwargs. Give one.",
                param=name,
            )
        setattr(video, name, value)
    return pb.Completion(
        image_options=media_options.layered(image_layers),
        video_options=video,
        max_media_tokens=settings.max_media_tokens,
    )


def first_fault(faults: Sequence[Mapping[str, Any]]) -> InvalidRequest:
    """One of pydantic's complaints, naming the field as the caller wrote it."""
    fault, path = faults[0], ""
    if fault["type"] == "json_invalid":
        return InvalidRequest(f"The body is not valid JSON: {fault['ctx']['error']}.")
    steps = [step for step in fault["loc"] if step != "body"]
    if fault["type"] == "refused_field":
        steps.append(fault["ctx"]["field"])
    for before, step in zip([None, *steps], steps, strict=False):
        if isinstance(step, int):
            path += f"[{step}]"
        elif not (isinstance(before, int) and step in _PART_TYPES):  # Pydantic's name for a type.
            path += f".{step}" if path else step
    if not path:
        return InvalidRequest("The body must be a JSON object, sent as application/json.")
    joint = " " if fault["type"] == "refused_field" else ": "
    message = f"{path}{joint}{fault['msg']}".encode(errors="replace").decode()
    return InvalidRequest(message if message.endswith("?") else f"{message}.", param=path)


def _sampling(body: schema.ChatBody) -> Sampling:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", param="top_logprobs")
    return Sampling(
        **body.model_dump(include=_SAME_IN_SAMPLING),
        max_tokens=_one_of(body, "max_tokens", "max_completion_tokens", "max_new_tokens"),
        min_tokens=_one_of(body, "min_tokens", "min_new_tokens") or 0,
        top_logprobs=body.top_logprobs or 0 if body.logprobs else None,
    )


def _one_of(body: schema.ChatBody, *synonyms: str) -> int | None:
    given: dict[str, int] = body.model_dump(include=set(synonyms), exclude_none=True)
    if len(set(given.values())) > 1:
        listed = " and ".join(f"{name} is {value}" for name, value in given.items())
        raise InvalidRequest(f"{listed}, but they name one thing. Give one.", param=synonyms[0])
    return next(iter(given.values()), None)


def _fill(media: pb.Media, part: schema.ImagePart | schema.VideoPart, name: str) -> None:
    """In place, since handing a message to its parent copies it."""
    given = part.image_url if isinstance(part, schema.ImagePart) else part.video_url
    with naming(name):
        files = data_urls.decode(given.url)
    is_image = isinstance(given, schema.ImageUrl)
    media.name = name
    media.kind = media_pb2.MEDIA_KIND_IMAGE if is_image else media_pb2.MEDIA_KIND_VIDEO
    media.options.CopyFrom(_options(given))
    media.data = b"".join(files)
    if len(files) > 1:
        media.frame_sizes.extend(map(len, files))


def _options(given: BaseModel) -> media_pb2.MediaOptions:
    return media_options.from_names(dict(given))
