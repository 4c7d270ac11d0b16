"""Converts a call's arguments to a Completion message, and keeps its media ready for upload."""

import copy
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tandem.client import tools
from tandem.client.dict_messages import MediaOfKind, message_of
from tandem.client.inputs import Attachment, Media, Message, Options, Prompt
from tandem.client.sources import Upload, is_path, is_url, upload_of
from tandem_core.api import media_options, pages, response_format
from tandem_core.errors import ContractViolation, InvalidRequest, did_you_mean, naming_media_item
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.media_pb2 import MediaOptions, Source, UploadChunk
from tandem_core.v1.sampling_pb2 import Sampling

_CALL_KEYWORDS = Options.__annotations__.keys() | media_options.OPTIONS.keys() | {"system"}
_CALL_KEYWORDS |= {"tools", "tool_choice", "parallel_tool_calls"}
_HTTP_NAMES = {
    "guided_choice": "choices",
    "guided_regex": "regex",
    "guided_json": "response_format",
    "structured_outputs": "choices, regex or response_format",
}


class Request:
    def __init__(
        self, prompt: Prompt, media: Sequence[Attachment], options: Mapping[str, Any]
    ) -> None:
        """Reads and hashes files, so it can be slow."""
        self.completion = pb.Completion()
        self._uploads: dict[bytes, Upload] = {}
        given = _given(options, _CALL_KEYWORDS)
        system = given.pop("system", None)
        # Sorted, so that logprobs comes before top_logprobs and cannot overwrite it with 0.
        for name, value in sorted(given.items()):
            with _converting(name):
                self.completion.MergeFrom(_completion_with(name, value))
        is_continued = self.completion.continue_final_message
        for turn, message in enumerate(_conversation(prompt, media, is_continued)):
            with _converting(f"messages[{turn}]"):
                parts = self.completion.messages.add(
                    role=message.role,
                    reasoning_content=message.reasoning_content,
                    tool_calls=map(tools.call_of, message.tool_calls),
                    tool_call_id=message.tool_call_id,
                ).parts
                for index, part in enumerate(message.parts):
                    if isinstance(part, str):
                        parts.add(text=part)
                    else:
                        parts.add(media=self._media(part, f"messages[{turn}].parts[{index}]"))
        if system is not None:
            self._add_system(system)
        # The index of each media item that has the option.
        every = [part for message in self.completion.messages for part in message.parts]
        items = list(enumerate(part.media for part in every if part.HasField("media")))
        for_all = self.completion.image_options.pages
        self._asks_for_pages = [index for index, item in items if for_all or item.options.pages]
        for_videos = self.completion.video_options
        self._has_edges = media_options.has_edges(for_videos, *(item.options for _, item in items))
        self._asks_for_reuse = [
            index
            for index, item in items
            if (item.options if item.options.HasField("reuse_still") else for_videos).reuse_still
        ]

    def record_for_resume(self, response: object) -> None:
        """Adds the received tokens to `completion`, so another gateway can continue the answer."""
        if not isinstance(response, pb.ChatResponse):
            return
        resume = self.completion.resume
        if response.HasField("started") and not resume.answers:
            resume.seed, resume.fingerprint = response.started.seed, response.started.fingerprint
            resume.answers.extend([pb.ReceivedAnswer()] * (self.completion.n or 1))
        elif response.HasField("delta"):
            resume.answers[response.delta.choice].token_ids.extend(response.delta.token_ids)
            resume.answers[response.delta.choice].finish_reason = response.delta.finish_reason

    def check_options_were_used(self, response: pb.ChatResponse | pb.TokenizeResponse) -> None:
        """A server of an earlier release drops the options that it does not know."""
        first: pb.Started | pb.Tokenized
        if isinstance(response, pb.TokenizeResponse):
            first = response.tokenized
        elif response.HasField("started"):
            first = response.started
        else:
            return
        for field, _ in self.completion.ListFields():
            if field.number > max(first.last_known_field, pb.Completion.RESUME_FIELD_NUMBER):
                message = f"The server is too old to take {field.name}. Upgrade it."
                raise InvalidRequest(message, param=field.name)
        if self._has_edges and not first.last_known_field:
            message = "The server is too old to take shortest_edge or longest_edge. Upgrade it."
            raise InvalidRequest(message)
        reports = first.media
        if not all(pages.was_heeded(reports[index]) for index in self._asks_for_pages if reports):
            raise InvalidRequest("The server is too old to take pages. Upgrade it.", param="pages")
        if reports and any(media_options.ignored_reuse(reports[at]) for at in self._asks_for_reuse):
            message = "The server is too old to take reuse_still. Upgrade it."
            raise InvalidRequest(message, param="reuse_still")

    def chunks_of(self, source: Source) -> Iterator[UploadChunk]:
        if source.digest not in self._uploads:
            raise ContractViolation(f"The server asked for {source.digest.hex()}, never offered.")
        return (UploadChunk(data=data) for data in self._uploads[source.digest].chunks())

    def _add_system(self, text: str) -> None:
        messages = self.completion.messages
        if messages[0].role in ("system", "developer"):
            raise InvalidRequest(
                "system is given, but the prompt starts with a system message. Give one.",
                param="system",
            )
        with _converting("system"):
            messages.insert(0, pb.Message(role="system", parts=[pb.Part(text=text)]))

    def _media(self, part: Attachment, default_name: str) -> pb.Media:
        media = _as_media(part)
        name = media.name or (
            os.fsdecode(media.content) if is_path(media.content) else default_name
        )
        name = name.encode(errors="replace").decode()  # A file's name need not be UTF-8.
        if is_url(media.content):
            item = pb.Media(url=media.content, name=name)
        else:
            upload = upload_of(media.content, name)
            self._uploads[upload.source.digest] = upload
            item = pb.Media(source=upload.source, name=name, frame_sizes=upload.frame_sizes)
        if isinstance(media, MediaOfKind):
            item.kind = media.kind
        with naming_media_item(name):
            for option, value in _given(media.options, media_options.OPTIONS).items():
                with _converting(option):
                    item.options.MergeFrom(_media_options_with(option, value))
        return item


def _conversation(prompt: Prompt, media: Sequence[Attachment], is_continued: bool) -> list[Message]:
    turns = [Message("user", prompt)] if isinstance(prompt, str) else prompt
    if not isinstance(turns, Sequence) or not turns:
        raise InvalidRequest(
            "The prompt must be a string, or a list of messages. Media goes after it.",
            param="prompt",
        )
    with _converting("prompt"):
        messages = [message_of(turn, f"messages[{n}]") for n, turn in enumerate(turns)]
    # If the last message is the start of the answer, the media belongs to the question before it.
    index = -2 if is_continued and len(messages) > 1 and messages[-1].role == "assistant" else -1
    messages[index] = question = copy.copy(messages[index])
    question.parts = (*map(_as_media, media), *question.parts)
    return messages


def _as_media(part: Attachment) -> Media:
    if isinstance(part, list | tuple):
        raise InvalidRequest(
            "A list could be several items or one video. Give items one by one (*items), or a "
            "video's frames as Media(frames, fps=...)."
        )
    return part if isinstance(part, Media) else Media(part)


def _given(options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Returns the options that are not None. Raises if a name is unknown."""
    for name in options:
        if name not in known:
            hint = (
                f" Use {_HTTP_NAMES[name]}." if name in _HTTP_NAMES else did_you_mean(name, known)
            )
            raise InvalidRequest(f"{name} is not a known option.{hint}", param=name)
    return {name: value for name, value in options.items() if value is not None}


@contextmanager
def _converting(name: str) -> Iterator[None]:
    """Adds the name of the bad value to a protobuf error, which does not have it."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, LookupError) as error:
        raise InvalidRequest(f"{name} has an unusable value: {error}", param=name) from error


def _media_options_with(name: str, value: Any) -> MediaOptions:
    if name in ("sampling", "background") and not value:  # protobuf takes sampling=0 as unset.
        return MediaOptions(**{name: value})
    return media_options.from_names({name: value})


def _completion_with(name: str, value: Any) -> pb.Completion:
    """Returns a Completion in which only this option is set."""
    match name:
        case "stop":
            return pb.Completion(stop=[value] if isinstance(value, str) else value)
        case "choices" | "regex" if not value:  # protobuf would take it as no constraint.
            raise ValueError("it is empty")
        case "choices" if isinstance(value, str):
            raise TypeError("give a list of strings")
        case "logprobs":
            return pb.Completion(sampling=Sampling(top_logprobs=0 if value else None))
        case "response_format":
            return pb.Completion(sampling=Sampling(json_schema=response_format.schema_of(value)))
        case "tools":
            return pb.Completion(tools=map(tools.tool_of, value))
        case "tool_choice":
            return pb.Completion(tool_choice=tools.choice_of(value))
        case "chat_template_kwargs":
            return pb.Completion(chat_template_kwargs=json.dumps(dict(value)))
        case _ if name in media_options.OPTIONS:
            options = _media_options_with(name, value)
            return pb.Completion(
                image_options=media_options.only_for(media_options.IMAGE, options),
                video_options=media_options.only_for(media_options.VIDEO, options),
            )
        case _ if name in Sampling.DESCRIPTOR.fields_by_name:
            return pb.Completion(sampling=Sampling(**{name: value}))
    return pb.Completion(**{name: value})
