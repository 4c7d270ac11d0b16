"""The bodies of HTTP requests. The names and docstrings of these models appear in /openapi.json.

Only names and types are checked here. Values are checked later, by code that gRPC requests share.
"""

import functools
import json
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    FailFast,
    Field,
    Tag,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

from tandem_core.api import media_options
from tandem_core.api.media_options import ANY_KIND, IMAGE, VIDEO, Http
from tandem_core.errors import did_you_mean


def _check_encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start} is half of a surrogate pair") from None
    return text


Text = Annotated[str, AfterValidator(_check_encodable)]
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Item = TypeVar("Item")
# Only the first error is reported, and a long list could have an error in each item.
List = Annotated[list[Item], FailFast()]
Channel = Annotated[int, Field(ge=0, le=255)]


class Fields(BaseModel):
    """The base of all models. It treats null as a missing field, and rejects unknown fields."""

    model_config = ConfigDict(extra="forbid")
    # Fields that are accepted and dropped, because they cannot change an answer.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # Fields of other servers that Tandem lacks, each with the values that have no effect.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _only_known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        for name, value in given.items():
            if value is None or name in cls.ignored or value in cls.unsupported.get(name, ()):
                continue
            if name not in _names_of(cls):
                raise _field_error(name, cls)
            kept[name] = value
        return kept


@functools.cache
def _names_of(model: type[Fields]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


def _field_error(name: str, model: type[Fields]) -> PydanticCustomError:
    name = name.encode(errors="replace").decode()[:100]
    if name in model.unsupported and "function" in name:
        reason = "is not supported. Use tools, tool_choice and tool_calls, which replaced it"
    elif name in model.unsupported:
        reason = "is not supported"
    elif hint := did_you_mean(name, _names_of(model)):
        reason = f"is not a known field.{hint}"
    else:
        reason = "is not a known field"
    return PydanticCustomError("refused_field", "{reason}", {"field": name, "reason": reason})


Model = TypeVar("Model", bound=Fields)


def _option_field(option: media_options.Option) -> tuple[Any, Any]:
    """Returns the annotation and the default of a media option's field."""
    annotation: Any
    default: str | None = None
    match option.type:
        case media_options.Number(proto_type):
            annotation = {"int32": Int32, "int64": Int64, "double": float}[proto_type]
        case media_options.Choice() as choice:
            annotation, default = Literal[tuple(choice.spellings)], choice.default
        case media_options.Color():
            annotation = tuple[Channel, Channel, Channel]
        case media_options.Pages() as pages:
            annotation = Annotated[Text, BeforeValidator(pages.to_proto, str | int | list[int])]
    if default is None:
        annotation |= None
    return annotation, Field(default, alias=option.http_name)


def _with_options(place: Http, kind: media_options.Kind) -> Callable[[type[Model]], type[Model]]:
    """A class decorator. It adds the media options that `place` takes for `kind` as fields."""
    fields: dict[str, Any] = {
        name: _option_field(option)
        for name, option in media_options.OPTIONS.items()
        if place in option.http and option.applies_to(kind)
    }

    def extend(model: type[Model]) -> type[Model]:
        bases: Any = (model, create_model("Options", __base__=Fields, **fields))
        return create_model(model.__name__, __base__=bases, __doc__=model.__doc__)

    return extend


@_with_options(Http.ITEM, IMAGE)
class ImageUrl(Fields):
    url: str


@_with_options(Http.ITEM, VIDEO)
class VideoUrl(Fields):
    url: str


@_with_options(Http.ITEM, ANY_KIND)
class FileReference(Fields):
    """Its bytes say whether it is an image, a document or a video. That kind's options apply."""

    file_id: str | None = None
    file_data: str | None = None
    filename: Text | None = None

    @model_validator(mode="after")
    def _has_one_content(self) -> Self:
        if (self.file_id is None) == (self.file_data is None):
            raise ValueError("give either file_id or file_data")
        return self


def _or_string(usual: Any, expand: Callable[[str], object]) -> BeforeValidator:
    """Lets a field of type `usual` be a plain string too, which `expand` converts."""
    return BeforeValidator(
        lambda given: expand(given) if isinstance(given, str) else given, usual | str
    )


class TextPart(Fields):
    type: Literal["text"]
    text: Text


class _MediaPart(Fields):
    ignored = frozenset({"uuid"})  # vLLM's cache key. Tandem's key is a hash of the bytes.


class ImagePart(_MediaPart):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, _or_string(ImageUrl, lambda url: {"url": url})]


class VideoPart(_MediaPart):
    type: Literal["video_url"]
    video_url: Annotated[VideoUrl, _or_string(VideoUrl, lambda url: {"url": url})]


class FilePart(_MediaPart):
    type: Literal["file"]
    file: FileReference


MediaPart = ImagePart | VideoPart | FilePart
Part = Annotated[TextPart | MediaPart, Field(discriminator="type")]


class FunctionName(Fields):
    name: Text


class Function(FunctionName):
    ignored = frozenset({"strict"})  # Arguments always match their schema.

    description: Text = ""
    parameters: dict[str, Any] | None = None


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[List[NamedTool], Field(min_length=1)]


class AllowedToolsChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _kind_of_choice(given: object) -> str:
    if not isinstance(given, dict):
        return "mode"
    return "allowed_tools" if given.get("type") == "allowed_tools" else "named"


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("mode")]
    | Annotated[NamedTool, Tag("named")]
    | Annotated[AllowedToolsChoice, Tag("allowed_tools")],
    Discriminator(_kind_of_choice),
]


def _as_json_text(given: object) -> object:
    return json.dumps(given) if isinstance(given, dict) else given


class FunctionCall(FunctionName):
    ignored = frozenset({"parsed_arguments"})  # The openai package adds it.

    arguments: Annotated[Text, BeforeValidator(_as_json_text, str | dict[str, Any])] = ""


class ToolCall(Fields):
    ignored = frozenset({"index"})  # It stays in a call that was put together from a stream.

    id: Text = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Fields):
    # The openai package adds "parsed" to a message that it has parsed.
    ignored = frozenset({"name", "annotations", "parsed"})
    unsupported: ClassVar = {"function_call": ()}

    role: Text = Field(examples=["user"])
    content: Annotated[
        List[Part], _or_string(list[Part], lambda text: [{"type": "text", "text": text}])
    ] = []
    reasoning_content: Text = ""
    tool_calls: List[ToolCall] = []
    tool_call_id: Text = ""


@_with_options(Http.IMAGE_IO, IMAGE)
class ImageIo(Fields):
    pass


@_with_options(Http.VIDEO_IO, VIDEO)
class FrameCount(Fields):
    pass


class MediaIoKwargs(Fields):
    image: ImageIo = ImageIo()
    video: FrameCount = FrameCount()


@_with_options(Http.PROCESSOR, IMAGE)
class PixelBounds(Fields):
    pass


@_with_options(Http.PROCESSOR, VIDEO)
class VideoProcessorKwargs(Fields):
    pass


@_with_options(Http.PROCESSOR, ANY_KIND)
class ProcessorKwargs(Fields):
    images_kwargs: PixelBounds = PixelBounds()
    videos_kwargs: VideoProcessorKwargs = VideoProcessorKwargs()


class MediaSettings(Fields):
    """The request fields whose defaults come from the gateway's flags."""

    media_io_kwargs: MediaIoKwargs = MediaIoKwargs()
    mm_processor_kwargs: ProcessorKwargs = ProcessorKwargs()
    max_media_tokens: Int32 | None = None


class StreamOptions(Fields):
    ignored = frozenset({"include_obfuscation"})
    unsupported: ClassVar = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


class ChatBody(MediaSettings):
    ignored = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier"}
        | {"prompt_cache_key", "prompt_cache_retention", "request_id"}
    )
    unsupported: ClassVar = {
        "functions": ([],),
        "modalities": (["text"],),
        "function_call": ("none", "auto"),
        "best_of": (1,),
        "echo": (False,),
        "use_beam_search": (False,),
        "include_stop_str_in_output": (False,),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "add_special_tokens": (False,),
        "spaces_between_special_tokens": (True,),
        "length_penalty": (1,),
        "priority": (0,),
        "session_id": (-1,),
    }

    model: Text = ""
    messages: List[Message]
    chat_template_kwargs: dict[str, Any] = {}
    response_format: dict[str, Any] = {"type": "text"}
    tools: List[Tool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool | None = None
    n: Int32 = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    seed: Int64 | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[TokenId, float] = {}

    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    max_new_tokens: Int32 | None = None
    min_tokens: Int32 | None = None
    min_new_tokens: Int32 | None = None
    stop: Annotated[List[Text], _or_string(list[Text], lambda one: [one])] = []
    stop_token_ids: List[TokenId] = []
    ignore_eos: bool = False

    logprobs: bool = False
    top_logprobs: Int32 | None = None
    skip_special_tokens: bool | None = None
    return_token_ids: bool = False
    cache_salt: Text = ""


class UploadFields(Fields):
    purpose: str = "user_data"
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    lifetime_s: int | None = Field(None, alias="expires_after[seconds]", ge=1, le=30 * 24 * 3600)
