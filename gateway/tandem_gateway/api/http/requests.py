"""Converts an OpenAI-style request body to the Completion message of the gRPC API."""

import json
from collections.abc import Iterator, Mapping

from pydantic import BaseModel

from tandem_core.api import media_options, response_format
from tandem_core.errors import InvalidRequest, naming_media_item
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1 import media_pb2
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_gateway.api.http import data_urls, schema
from tandem_gateway.media.files import StoredFile

_KINDS = {
    "image_url": media_pb2.MEDIA_KIND_IMAGE,
    "video_url": media_pb2.MEDIA_KIND_VIDEO,
    "file": media_pb2.MEDIA_KIND_UNSPECIFIED,
}
_Files = Mapping[str, StoredFile]


def file_ids_in(body: schema.ChatBody) -> Iterator[str]:
    for message in body.messages:
        for part in message.content:
            if isinstance(part, schema.FilePart) and part.file.file_id is not None:
                yield part.file.file_id


def completion_of(body: schema.ChatBody, files: _Files) -> pb.Completion:
    media_settings = media_settings_of(body)
    completion = pb.Completion(
        model=body.model,
        sampling=_sampling(body),
        stop=body.stop,
        skip_special_tokens=body.skip_special_tokens,
        cache_salt=body.cache_salt,
        return_token_ids=body.return_token_ids,
        n=body.n,
    )
    completion.MergeFrom(media_settings)
    if body.chat_template_kwargs:
        completion.chat_template_kwargs = json.dumps(body.chat_template_kwargs)
    for turn, message in enumerate(body.messages):
        reasoning = message.reasoning_content
        parts = completion.messages.add(role=message.role, reasoning_content=reasoning).parts
        for index, part in enumerate(message.content):
            if isinstance(part, schema.TextPart):
                parts.add(text=part.text)
            else:
                _fill_media(parts.add().media, part, f"messages[{turn}].content[{index}]", files)
    return completion


def media_settings_of(settings: schema.MediaSettings) -> pb.Completion:
    """Returns a Completion that has only the media options for the whole request."""
    io, processor = settings.media_io_kwargs, settings.mm_processor_kwargs
    flat = _options(processor)
    flat_image = media_options.only_for(media_pb2.MEDIA_KIND_IMAGE, flat)
    flat_video = media_options.only_for(media_pb2.MEDIA_KIND_VIDEO, flat)
    image = media_options.merge([flat_image, _options(processor.images_kwargs), _options(io.image)])
    video = media_options.merge([flat_video, _options(processor.videos_kwargs)])
    for name, value in io.video.model_dump(exclude_none=True).items():
        if video.HasField(name) and getattr(video, name) != value:  # type: ignore[arg-type]
            raise InvalidRequest(
                f"{name} is {value:g} in media_io_kwargs, but {getattr(video, name):g} in "
                "mm_processor_kwargs. Give one.",
                param=name,
            )
        setattr(video, name, value)
    return pb.Completion(
        image_options=image, video_options=video, max_media_tokens=settings.max_media_tokens
    )


def _sampling(body: schema.ChatBody) -> Sampling:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", param="top_logprobs")
    # A field of the body goes to the field of Sampling that has the same name.
    fields = body.model_dump(include=set(Sampling.DESCRIPTOR.fields_by_name))
    fields["max_tokens"] = _one_of(body, "max_tokens", "max_completion_tokens", "max_new_tokens")
    fields["min_tokens"] = _one_of(body, "min_tokens", "min_new_tokens") or 0
    fields["top_logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
    return Sampling(**fields, json_schema=response_format.schema_of(body.response_format))


def _one_of(body: schema.ChatBody, *synonyms: str) -> int | None:
    given: dict[str, int] = body.model_dump(include=set(synonyms), exclude_none=True)
    if len(set(given.values())) > 1:
        listed = " and ".join(f"{name} is {value}" for name, value in given.items())
        raise InvalidRequest(f"{listed}, but they name one thing. Give one.", param=synonyms[0])
    return next(iter(given.values()), None)


def _fill_media(media: pb.Media, part: schema.MediaPart, path: str, files: _Files) -> None:
    """Fills `media` in place, because adding a finished message to its parent copies its bytes."""
    given: schema.ImageUrl | schema.VideoUrl | schema.FileReference = getattr(part, part.type)
    media.kind = _KINDS[part.type]
    media.options.CopyFrom(_options(given))
    if not isinstance(given, schema.FileReference):
        media.name, url = path, given.url
    elif given.file_id is not None:
        media.name = given.filename or files[given.file_id].name
        media.source.CopyFrom(files[given.file_id].source)
        return
    else:
        media.name, url = given.filename or path, data_urls.as_url(given.file_data or "")
    if url[:5].lower() != "data:":
        media.url = url.encode(errors="replace").decode()
        return
    with naming_media_item(media.name):
        contents = data_urls.decode(url)
    media.data = b"".join(contents)
    if len(contents) > 1:
        media.frame_sizes.extend(map(len, contents))


def _options(given: BaseModel) -> media_pb2.MediaOptions:
    return media_options.from_names(dict(given))
