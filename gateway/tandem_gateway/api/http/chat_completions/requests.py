"""Converts an OpenAI-style request body to the Completion message of the gRPC API."""

import hashlib
import json
from collections.abc import AsyncGenerator, Mapping

from pydantic import BaseModel

from tandem_core.api import data_urls, media_options
from tandem_core.errors import InvalidRequest, naming_media_item
from tandem_core.rpc import uploads
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1 import media_pb2
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_gateway.api.http import schema
from tandem_gateway.api.http.chat_completions.constraints import constraint_of
from tandem_gateway.inputs import limits
from tandem_gateway.media.files import StoredFile

_KINDS = {
    "image_url": media_pb2.MEDIA_KIND_IMAGE,
    "video_url": media_pb2.MEDIA_KIND_VIDEO,
    "file": media_pb2.MEDIA_KIND_UNSPECIFIED,
}
_Files = Mapping[str, StoredFile]


class InlineFiles:
    """The files of a request's data: URLs. A Completion would hold a second copy of them."""

    def __init__(self) -> None:
        self.size = 0
        self.frames = 0
        self.pieces: dict[bytes, list[bytes]] = {}  # By digest.

    def add(self, *urls: str) -> tuple[media_pb2.Source, list[int]]:
        """Returns the file's Source, and the sizes of its frames if it has several."""
        pieces: list[bytes] = []
        for url in urls:
            pieces += data_urls.decode(url, self.frames + len(pieces))
        digest, sizes = hashlib.sha256(), list(map(len, pieces))
        for piece in pieces:
            digest.update(piece)
        self.pieces[digest.digest()] = pieces
        self.size += sum(sizes)
        self.frames += len(pieces) - 1
        source = media_pb2.Source(digest=digest.digest(), size_bytes=sum(sizes))
        return source, sizes if len(sizes) > 1 else []

    def chunks(self, source: media_pb2.Source) -> AsyncGenerator[bytes, None]:
        async def of_each_piece() -> AsyncGenerator[bytes, None]:
            for piece in self.pieces[source.digest]:
                for chunk in uploads.in_chunks(piece):
                    yield chunk

        return uploads.without_small_chunks(of_each_piece())


def file_ids_in(body: schema.ChatBody) -> list[str]:
    parts = (part for message in body.messages for part in message.content)
    media = [part for part in parts if not isinstance(part, schema.TextPart)]
    limits.check_media_items(len(media))
    files = (part.file for part in media if isinstance(part, schema.FilePart))
    return [file.file_id for file in files if file.file_id is not None]


def completion_of(body: schema.ChatBody, files: _Files, inline: InlineFiles) -> pb.Completion:
    """Adds the files of the data: URLs to `inline`."""
    media_settings = media_settings_of(body)
    completion = pb.Completion(
        model=body.model,
        sampling=_sampling(body),
        stop=body.stop,
        skip_special_tokens=body.skip_special_tokens,
        cache_salt=body.cache_salt,
        return_token_ids=body.return_token_ids,
        n=body.n,
        tools=[_tool(tool.function) for tool in body.tools],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs=_template_kwargs(body),
    )
    completion.MergeFrom(media_settings)
    completion.MergeFrom(constraint_of(body))
    for turn, message in enumerate(body.messages):
        reasoning = message.reasoning_content or message.reasoning
        if message.reasoning not in ("", reasoning):
            problem = f"messages[{turn}] has reasoning and reasoning_content, which differ."
            raise InvalidRequest(problem, param=f"messages[{turn}].reasoning")
        parts = completion.messages.add(
            role=message.role,
            reasoning_content=reasoning,
            tool_calls=map(_tool_call, message.tool_calls),
            tool_call_id=message.tool_call_id,
        ).parts
        for index, part in enumerate(message.content):
            if isinstance(part, schema.TextPart):
                parts.add(text=part.text)
            else:
                path = f"messages[{turn}].content[{index}]"
                _fill_media(parts.add().media, part, path, files, inline)
    limits.check(completion)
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
    is_sampled = False not in (processor.do_sample_frames, processor.videos_kwargs.do_sample_frames)
    if not (is_sampled or video.HasField("num_frames") or video.HasField("fps")):
        video.num_frames = -1
    return pb.Completion(
        image_options=image, video_options=video, max_media_tokens=settings.max_media_tokens
    )


def _template_kwargs(body: schema.ChatBody) -> str:
    variables = dict(body.chat_template_kwargs)
    for name in ("enable_thinking", "reasoning_effort", "verbosity"):
        value = getattr(body, name)
        if value is not None and variables.setdefault(name, value) != value:
            message = f"{name} has another value in chat_template_kwargs. Give one."
            raise InvalidRequest(message, param=name)
    return json.dumps(variables) if variables else ""


def _tool(function: schema.Function) -> pb.Tool:
    parameters = "" if function.parameters is None else json.dumps(function.parameters)
    return pb.Tool(
        name=function.name,
        description=function.description,
        parameters=parameters,
        strict=function.strict,
    )


def _tool_choice(choice: schema.ToolChoice) -> pb.ToolChoice | None:
    if isinstance(choice, schema.NamedTool):
        return pb.ToolChoice(mode="required", names=[choice.function.name])
    if isinstance(choice, schema.AllowedToolsChoice):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return pb.ToolChoice(mode=choice.allowed_tools.mode, names=names)
    return None if choice == "auto" else pb.ToolChoice(mode=choice)


def _tool_call(call: schema.ToolCall) -> pb.ToolCall:
    return pb.ToolCall(id=call.id, name=call.function.name, arguments=call.function.arguments)


def _sampling(body: schema.ChatBody) -> Sampling:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", param="top_logprobs")
    # A field of the body goes to the field of Sampling that has the same name.
    fields = body.model_dump(include=set(Sampling.DESCRIPTOR.fields_by_name))
    fields["max_tokens"] = _one_of(body, "max_tokens", "max_completion_tokens", "max_new_tokens")
    fields["min_tokens"] = _one_of(body, "min_tokens", "min_new_tokens") or 0
    fields["top_logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
    return Sampling(**fields)


def _one_of(body: schema.ChatBody, *synonyms: str) -> int | None:
    given: dict[str, int] = body.model_dump(include=set(synonyms), exclude_none=True)
    given = {name: value for name, value in given.items() if value != -1}  # It means no limit.
    if len(set(given.values())) > 1:
        listed = " and ".join(f"{name} is {value}" for name, value in given.items())
        raise InvalidRequest(f"{listed}, but they name one thing. Give one.", param=synonyms[0])
    return next(iter(given.values()), None)


def _fill_media(
    media: pb.Media, part: schema.MediaPart, path: str, files: _Files, inline: InlineFiles
) -> None:
    given: schema.ImageUrl | schema.VideoUrl | schema.FileReference = getattr(part, part.type)
    media.kind = _KINDS[part.type]
    media.options.CopyFrom(_options(given))
    if not isinstance(given, schema.FileReference):
        media.name, url, is_bare = path, given.url, False
    elif given.file_id is not None:
        media.name = given.filename or files[given.file_id].name
        media.source.CopyFrom(files[given.file_id].source)
        return
    else:
        media.name, url = given.filename or path, given.file_data or ""
        is_bare = data_urls.is_bare_base64(url)
    urls = url if isinstance(url, list) else [url]
    remote = [each for each in urls if each[:5].lower() != "data:" and not is_bare]
    if remote:
        if len(remote) < len(urls):
            message = f"{path} has data: URLs and other URLs as frames. Use one kind."
            raise InvalidRequest(message, param=path)
        limits.check_url(max(remote, key=len))
        remote = [each.encode(errors="replace").decode() for each in remote]
        if len(remote) > 1:
            media.frame_urls.extend(remote)
        else:
            media.url = remote[0]
        return
    with naming_media_item(media.name):
        source, frame_sizes = inline.add(*urls)
    media.source.CopyFrom(source)
    media.frame_sizes.extend(frame_sizes)


def _options(given: BaseModel) -> media_pb2.MediaOptions:
    return media_options.from_names(dict(given))
