"""Converts a message in OpenAI's form to a Message. Qwen's and transformers' parts work too."""

from collections.abc import Mapping
from typing import Any

from tandem.client.inputs import Attachment, Media, Message
from tandem.client.sources import is_data_url, is_url
from tandem_core.errors import InvalidRequest, did_you_mean
from tandem_core.v1 import media_pb2 as pb

_KINDS = {
    "image_url": pb.MEDIA_KIND_IMAGE,
    "image": pb.MEDIA_KIND_IMAGE,
    "image_pil": pb.MEDIA_KIND_IMAGE,
    "video_url": pb.MEDIA_KIND_VIDEO,
    "video": pb.MEDIA_KIND_VIDEO,
    "file": pb.MEDIA_KIND_UNSPECIFIED,
}
_MESSAGE_KEYS = ("role", "content", "reasoning_content", "reasoning", "tool_calls", "tool_call_id")
# These cannot change an answer.
_IGNORED_IN_PARTS = {"id", "uuid", "index", "annotations", "cache_control"}
_IGNORED = _IGNORED_IN_PARTS | {"name", "parsed", "provider_specific_fields"}


class MediaOfKind(Media):
    """An item whose part says what it is. An animation in an image_url is one image, as in HTTP."""

    kind: pb.MediaKind.ValueType


def message_of(given: Any, path: str) -> Message:
    if isinstance(given, Message):
        return given
    if hasattr(given, "model_dump"):  # A reply of the openai package.
        given = given.model_dump()
    if not isinstance(given, Mapping):
        raise InvalidRequest(
            f"{path} must be a tandem.Message or a dict, not {type(given).__name__}. "
            "Media goes after the prompt.",
            param="prompt",
        )
    fields = _without_empty(given, _IGNORED)
    _check_keys(fields, _MESSAGE_KEYS, path)
    if "role" not in fields:
        raise InvalidRequest(f"{path} has no role.", param=f"{path}.role")
    content = fields.get("content", ())
    parts = content if isinstance(content, list | tuple) else [content]
    return Message(
        fields["role"],
        *(_part_of(part, f"{path}.content[{index}]") for index, part in enumerate(parts)),
        reasoning_content=fields.get("reasoning_content") or fields.get("reasoning", ""),
        tool_calls=fields.get("tool_calls", ()),
        tool_call_id=fields.get("tool_call_id", ""),
    )


def _part_of(part: Any, path: str) -> Attachment:
    if not isinstance(part, Mapping):
        return part  # type: ignore[no-any-return]
    fields = _without_empty(part, _IGNORED_IN_PARTS)
    kind = fields.pop("type", None)
    if kind == "text":
        _check_keys(fields, ("text",), path)
        if not isinstance(text := fields.get("text"), str):
            raise InvalidRequest(f"{path}.text must be a string.", param=f"{path}.text")
        return text
    if kind not in _KINDS:
        raise InvalidRequest(
            f"{path} has the type {kind!r}. Use one of text, {', '.join(_KINDS)}.",
            param=f"{path}.type",
        )
    if isinstance(fields.get(kind), Mapping):
        fields |= _without_empty(fields.pop(kind), _IGNORED_IN_PARTS)
    if "file_id" in fields:
        raise InvalidRequest(
            f"{path} has a file_id, which only the HTTP API takes. Give the file as a Path.",
            param=f"{path}.file.file_id",
        )
    if isinstance(data := fields.get("file_data"), str) and not is_data_url(data):
        fields["file_data"] = f"data:;base64,{data}"
    contents = [fields.pop(key) for key in (kind, "url", "path", "file_data") if key in fields]
    if len(contents) != 1:
        raise InvalidRequest(f"{path} must have one {kind}, not {len(contents)}.", param=path)
    _check_names_no_file(contents[0], path)
    media = MediaOfKind(contents[0], name=fields.pop("filename", path))
    media.kind, media.options = _KINDS[kind], fields  # type: ignore[assignment]
    return media


def _check_names_no_file(content: object, path: str) -> None:
    """Programs pass on the messages of their own users, who must not read this machine's files."""
    if isinstance(content, list | tuple):
        names_file = any(isinstance(frame, str) and not is_data_url(frame) for frame in content)
    else:
        names_file = isinstance(content, str) and not (is_url(content) or is_data_url(content))
    if names_file:
        raise InvalidRequest(
            f"{path} has a string that is not a URL, or a frame that is not a data: URL. To send "
            "a file from this machine, give it as a pathlib.Path.",
            param=path,
        )


def _without_empty(fields: Mapping[str, Any], ignored: set[str]) -> dict[str, Any]:
    return {
        key: value
        for key, value in fields.items()
        if key not in ignored and value is not None and not (isinstance(value, list) and not value)
    }


def _check_keys(fields: Mapping[str, Any], known: tuple[str, ...], path: str) -> None:
    for key in fields:
        if key not in known:
            hint = did_you_mean(str(key), known)
            raise InvalidRequest(f"{path}.{key} is not a known field.{hint}", param=f"{path}.{key}")
