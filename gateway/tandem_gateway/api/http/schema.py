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
    PlainValidator,
    Tag,
    create_model,
    model_validator,
)

from tandem_core.api import media_options
from tandem_core.api.media_options import ANY_KIND, IMAGE, VIDEO, Http
from tandem_core.errors import did_you_mean
from tandem_gateway.api.http import dialects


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
    # Fields of other servers that Tandem lacks.
    unsupported: ClassVar[dialects.Refusals] = {}

    @model_validator(mode="before")
    @classmethod
    def _only_known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        for name, value in given.items():
            if value is None or name in cls.ignored:
                continue
            if name in _names_of(cls):
                kept[name] = value
            elif name not in cls.unsupported or value not in cls.unsupported[name][0]:
                raise dialects.refused(name, _reason(name, cls))
        return kept


@functools.cache
def _names_of(model: type[Fields]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


def _reason(name: str, model: type[Fields]) -> str:
    if name in model.unsupported:
        return f"is not supported. {model.unsupported[name][1]}".removesuffix(". ")
    hint = did_you_mean(name[:100], _names_of(model))
    return f"is not a known field.{hint}" if hint else "is not a known field"


Model = TypeVar("Model", bound=Fields)


def _option_field(option: media_options.Option) -> tuple[Any, Any]:
    """Returns the annotation and the default of a media option's field."""
    annotation: Any
    default: str | None = None
    match option.type:
        case media_options.Number(proto_type):
            annotation = {"int32": Int32, "int64": Int64, "double": float}[proto_type]
        case media_options.Choice() as choice:
            spellings = (*choice.spellings, *choice.synonyms)
            annotation, default = Literal[spellings], choice.default
        case media_options.Color():
            annotation = tuple[Channel, Channel, Channel]
        case media_options.Pages() as pages:
            annotation = Annotated[Text, BeforeValidator(pages.to_proto, str | int | list[int])]
        case media_options.Switch():
            annotation = bool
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


class _MediaReference(Fields):
    ignored = frozenset({"format", "mime_type"})  # The encoder finds the format from the bytes.
    unsupported = dialects.REFUSED_IN_MEDIA


@_with_options(Http.ITEM, IMAGE)
class ImageUrl(_MediaReference):
    url: str


def _url_or_frames(given: object) -> object:
    is_list = isinstance(given, list) and given and all(isinstance(url, str) for url in given)
    if not (is_list or isinstance(given, str)):
        raise ValueError("give a URL, or a list with the URL of each frame")
    return given


@_with_options(Http.ITEM, VIDEO)
class VideoUrl(_MediaReference):
    """A list of URLs gives the frames."""

    url: Annotated[str | list[str], PlainValidator(_url_or_frames, str | list[str])]


@_with_options(Http.ITEM, ANY_KIND)
class FileReference(_MediaReference):
    """Its bytes say whether it is an image, a document or a video. That kind's options apply."""

    file_id: str | None = None
    file_data: str | None = None
    filename: Text | None = None

    @model_validator(mode="after")
    def _has_one_content(self) -> Self:
        if (self.file_id is None) == (self.file_data is None):
            raise ValueError("give either file_id or file_data")
        return self


def or_string(usual: Any, expand: Callable[[str], object]) -> BeforeValidator:
    """Lets a field of type `usual` be a plain string too, which `expand` converts."""
    return BeforeValidator(
        lambda given: expand(given) if isinstance(given, str) else given, usual | str
    )


class TextPart(Fields):
    ignored = dialects.PART_LABELS

    type: Literal["text"]
    text: Text


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, or_string(ImageUrl, lambda url: {"url": url})]


class VideoPart(Fields):
    type: Literal["video_url"]
    video_url: Annotated[VideoUrl, or_string(VideoUrl, lambda url: {"url": url})]


class FilePart(Fields):
    type: Literal["file"]
    file: FileReference


MediaPart = ImagePart | VideoPart | FilePart
Part = Annotated[
    TextPart | MediaPart, Field(discriminator="type"), BeforeValidator(dialects.standard_part)
]


class FunctionName(Fields):
    name: Text


class Function(FunctionName):
    ignored = dialects.CACHE_HINTS

    description: Text = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Fields):
    ignored = dialects.CACHE_HINTS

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
    # "index" stays in a call that was put together from a stream.
    ignored = frozenset({"index", "provider_specific_fields"})

    id: Text = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Fields):
    # The openai package adds "parsed", and LiteLLM adds "provider_specific_fields".
    ignored = dialects.PART_LABELS | {"name", "parsed", "provider_specific_fields"}
    unsupported = dialects.REFUSED_IN_MESSAGE

    role: Text = Field(examples=["user"])
    content: Annotated[
        List[Part], or_string(list[Part], lambda text: [{"type": "text", "text": text}])
    ] = []
    reasoning_content: Text = ""
    reasoning: Text = ""
    tool_calls: List[ToolCall] = []
    tool_call_id: Text = ""


@_with_options(Http.IMAGE_IO, IMAGE)
class ImageIo(Fields):
    pass


@_with_options(Http.VIDEO_IO, VIDEO)
class VideoIo(Fields):
    pass


class MediaIoKwargs(Fields):
    image: ImageIo = ImageIo()
    video: VideoIo = VideoIo()


class _ProcessorFields(Fields):
    unsupported = dialects.REFUSED_IN_PROCESSOR

    @model_validator(mode="wrap")
    @classmethod
    def _in_standard_form(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        return validate(dialects.standard_processor_kwargs(given))


@_with_options(Http.PROCESSOR, IMAGE)
class PixelBounds(_ProcessorFields):
    pass


@_with_options(Http.PROCESSOR, VIDEO)
class VideoProcessorKwargs(_ProcessorFields):
    do_sample_frames: bool | None = None


@_with_options(Http.PROCESSOR, ANY_KIND)
class ProcessorKwargs(_ProcessorFields):
    do_sample_frames: bool | None = None
    images_kwargs: PixelBounds = PixelBounds()
    videos_kwargs: VideoProcessorKwargs = VideoProcessorKwargs()


class MediaSettings(Fields):
    """The request fields whose defaults come from the gateway's flags."""

    media_io_kwargs: MediaIoKwargs = MediaIoKwargs()
    mm_processor_kwargs: ProcessorKwargs = ProcessorKwargs()
    max_media_tokens: Int32 | None = None


class StreamOptions(Fields):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class StructuredOutputs(Fields):
    """What the answer must match. Give one field."""

    ignored = frozenset({"disable_any_whitespace", "disable_fallback"})  # Both always hold.
    unsupported = dialects.REFUSED_IN_STRUCTURED_OUTPUTS

    json_schema: dict[str, Any] | Text | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Text | None = None
    choice: Annotated[list[Text] | None, FailFast()] = None


class AnswerSettings(MediaSettings):
    """The fields that /v1/chat/completions and /v1/responses share."""

    ignored = dialects.IGNORED_IN_BODY
    unsupported = dialects.REFUSED_IN_BODY
    conversation_field: ClassVar[str]

    model: Text = ""
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    enable_thinking: bool | None = None
    parallel_tool_calls: bool | None = None

    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: dict[str, Any] | Text | None = None
    guided_regex: Text | None = None
    guided_choice: Annotated[list[Text] | None, FailFast()] = None

    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    seed: Int64 | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[TokenId, float] = {}

    min_tokens: Int32 | None = None
    min_new_tokens: Int32 | None = None
    stop: Annotated[List[Text], or_string(list[Text], lambda one: [one])] = []
    stop_token_ids: List[TokenId] = []
    ignore_eos: bool = False

    stream: bool = False
    top_logprobs: Int32 | None = None
    skip_special_tokens: bool | None = None
    include_reasoning: bool = True
    cache_salt: Text = ""


class ChatBody(AnswerSettings):
    conversation_field = "messages"

    messages: List[Message]
    tools: List[Tool] = []
    tool_choice: ToolChoice = "auto"
    response_format: dict[str, Any] = {"type": "text"}
    reasoning_effort: Text | None = None
    verbosity: Text | None = None

    n: Int32 = 1
    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    max_new_tokens: Int32 | None = None

    stream_options: StreamOptions = StreamOptions()
    logprobs: bool = False
    return_token_ids: bool = False


class TokenizeBody(ChatBody):
    """Has `messages`, or a `prompt`, which is counted without the chat template."""

    messages: List[Message] = []
    prompt: Text | None = None
    add_special_tokens: bool | None = None  # For a prompt, true by default.

    @model_validator(mode="after")
    def _with_prompt_as_a_message(self) -> Self:
        if self.prompt is None and self.add_special_tokens:
            raise dialects.refused("add_special_tokens", _reason("add_special_tokens", ChatBody))
        if self.prompt is not None:
            if self.messages:
                raise dialects.refused("prompt", "cannot go with messages")
            self.messages = [
                Message(role="user", content=[TextPart(type="text", text=self.prompt)])
            ]
        return self


class UploadFields(Fields):
    purpose: str = "user_data"
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    lifetime_s: int | None = Field(None, alias="expires_after[seconds]", ge=1, le=30 * 24 * 3600)
