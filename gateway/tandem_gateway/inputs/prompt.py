"""Builds the decoder's prompt from the chat messages and the layout of each media item."""

import bisect
import itertools
import json
from collections.abc import Callable, Iterator, Sequence

from tandem_core.errors import ContractViolation, InvalidRequest
from tandem_core.model import tool_formats
from tandem_core.model.checkpoint import Json
from tandem_core.model.escaping import MEDIA_MARK, map_strings
from tandem_core.text.safe_template import SafeTemplate
from tandem_core.text.template import ChatTemplate, Turn
from tandem_core.text.tokenizer import Tokenizer
from tandem_core.v1.decoder_pb2 import PromptSegment, TokenRun
from tandem_core.v1.gateway_pb2 import Completion, Message
from tandem_core.v1.layout_pb2 import Layout, Span
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE
from tandem_gateway.inputs.prefix_ends import mark_media_ends, mark_turn_starts
from tandem_gateway.inputs.tools.messages import order_of, tool_fields_of
from tandem_gateway.inputs.tools.prompt import NO_TOOLS, ShownTools, ToolPrompt

IMAGE_TOKEN = "<IMAGE_TOKEN>"
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
# Clients send these to any model. One whose template does not read them has no such setting.
_HINTS = {"enable_thinking", "reasoning_effort", "verbosity"}


def check_messages(messages: Sequence[Message]) -> None:
    if not messages:
        raise InvalidRequest("messages is empty.", param="messages")
    for index, message in enumerate(messages):
        path = f"messages[{index}]"
        if message.role not in _ROLES:
            raise InvalidRequest(
                f"{path} has the role {message.role!r}. Use one of {', '.join(_ROLES)}.",
                param=f"{path}.role",
            )
        if message.reasoning_content and message.role != "assistant":
            raise InvalidRequest(
                f"{path} has reasoning_content, which only an assistant's message takes.",
                param=f"{path}.reasoning_content",
            )
        tool_fields_of(message, index)


def check_continuation(completion: Completion) -> None:
    param = "continue_final_message"
    if completion.add_generation_prompt:
        message = f"{param} and add_generation_prompt cannot both be true."
        raise InvalidRequest(message, param=param)
    if completion.messages[-1].tool_calls:
        raise InvalidRequest(f"{param} cannot continue a message with tool_calls.", param=param)
    if completion.tools and completion.messages[-1].role != "assistant":
        raise InvalidRequest(f"With tools, {param} needs an assistant's message.", param=param)
    is_constrained = completion.sampling.json_schema or completion.regex or completion.choices
    if continues_reasoning(completion.messages[-1]) and (is_constrained or completion.tools):
        raise InvalidRequest(
            f"{param} cannot continue reasoning in a request that has tools or structured output.",
            param=param,
        )


def continues_reasoning(last: Message) -> bool:
    """A message that has reasoning and no content is continued inside its reasoning."""
    has_content = any(part.text or part.HasField("media") for part in last.parts)
    return bool(last.reasoning_content) and not has_content


def token_ids_of(prompt: Sequence[PromptSegment]) -> Iterator[int]:
    for segment in prompt:
        yield from segment.tokens.token_ids
        yield from itertools.repeat(segment.span.placeholder_token_id, segment.span.shape.rows)


class PromptBuilder:
    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        thinks: bool = False,
        tool_format: tool_formats.ToolFormat = tool_formats.JSON,
        turn_start: str | None = None,
    ) -> None:
        self._turn_start_id = tokenizer.markers.get(turn_start or "")
        self.tools = ToolPrompt(template, tool_format, tokenizer.markers)
        self._thinks = thinks
        self._template = SafeTemplate(template, tokenizer.markers)
        self._variable_names = template.variables
        self._tokenizer = tokenizer

    def variables_of(self, chat_template_kwargs: str) -> Json:
        """Parses and checks a request's chat_template_kwargs."""
        try:
            variables: Json = json.loads(chat_template_kwargs or "{}")
            # encode() refuses a lone surrogate, which SafeTemplate could mistake for its escapes.
            map_strings(lambda text: text.encode().decode(), list(variables.values()))
        except (ValueError, AttributeError, RecursionError):
            raise InvalidRequest(
                "chat_template_kwargs must be a JSON object, with whole characters in its strings.",
                param="chat_template_kwargs",
            ) from None
        variables = self._with_thinking_switch(variables)
        unknown = [name for name in variables if name not in self._variable_names]
        if unknown:
            raise InvalidRequest(
                f"chat_template_kwargs has {unknown[0][:100]!r}, which this model's template never "
                f"reads. It reads: {', '.join(self._variable_names) or 'none'}.",
                param="chat_template_kwargs",
            )
        return variables

    def variables_for(self, completion: Completion) -> Json:
        variables = self.variables_of(completion.chat_template_kwargs)
        if completion.continue_final_message:
            check_continuation(completion)  # The prompt is cut, so the template need not know.
        elif completion.HasField("add_generation_prompt") and not completion.add_generation_prompt:
            name = "add_generation_prompt"
            if name not in self._variable_names:
                message = f"This model's chat template never reads {name}, so it must be true."
                raise InvalidRequest(message, param=name)
            variables[name] = False
        return variables

    def _with_thinking_switch(self, variables: Json) -> Json:
        """Sets enable_thinking from reasoning_effort, and drops the hints that have no effect."""
        names, effort = self._variable_names, variables.get("reasoning_effort")
        if effort is not None:
            variables.setdefault("enable_thinking", effort != "none")
        has_switch = "enable_thinking" in names or (effort and "reasoning_effort" in names)
        if self._thinks and not has_switch and not variables.get("enable_thinking", True):
            name = "reasoning_effort" if effort == "none" else "enable_thinking"
            raise InvalidRequest(
                f"This model always thinks: its chat template has no switch that {name} could "
                f"turn off. Remove {name}.",
                param=name,
            )
        return {key: each for key, each in variables.items() if key in names or key not in _HINTS}

    def build(
        self,
        messages: Sequence[Message],
        layouts: Sequence[Layout],
        variables: Json | None = None,
        *,
        continues: bool = False,
        tools: ShownTools = NO_TOOLS,
    ) -> list[PromptSegment]:
        """`layouts` has one entry for each media part, in order.

        With `continues`, the prompt ends where the last message's text does.
        """
        remaining = iter(layouts)
        turns: list[Turn] = []
        media: list[list[Layout]] = []  # For each turn.
        for index, message in enumerate(messages):
            content = list(_page_by_page(_message_content(message, index, remaining)))
            parts = [_template_part(part) for part in content]
            fields = tool_fields_of(message, index)
            turns.append(Turn(_ROLES[message.role], parts, message.reasoning_content, fields))
            media.append([part for part in content if isinstance(part, Layout)])
        uses_tools = tools.functions or any(t.tool_fields or t.role == "tool" for t in turns)
        if uses_tools:
            order = order_of(messages)
            turns, media = [turns[at] for at in order], [media[at] for at in order]
        items = list(itertools.chain.from_iterable(media))
        markers = sorted({layout.slot.marker for layout in items} - {""}, key=len, reverse=True)

        def texts_around_media(turns: list[Turn]) -> list[str]:
            if uses_tools:
                turns, listed = self.tools.rewrite(turns, tools)
                rendered = self._template.render(turns, (variables or {}) | listed)
                rendered = self.tools.format.without_marks(rendered)
            else:
                rendered = self._template.render(turns, variables)
            for marker in markers:
                rendered = rendered.replace(marker, MEDIA_MARK)
            return rendered.split(MEDIA_MARK)

        first, *others = texts_around_media(turns)
        if len(others) != len(items):
            _check_media_roles(turns, media, texts_around_media)
            raise ContractViolation(
                f"The chat template left {len(others)} places for {len(items)} media items."
            )
        if continues:
            first, *others = _left_open(turns, len(items), texts_around_media)
        pieces: list[str | Span] = [first]
        for layout, following in zip(items, others, strict=True):
            pieces += [s.span if s.HasField("span") else s.text for s in layout.segments]
            pieces.append(following)
        prompt = list(self._tokenise(pieces))
        if self._turn_start_id is not None:
            mark_turn_starts(prompt, self._turn_start_id)
            mark_media_ends(prompt, items)
        return prompt

    def _tokenise(self, pieces: list[str | Span]) -> Iterator[PromptSegment]:
        # Adjacent texts are joined first, because one token may cover parts of both.
        text = ""
        for piece in (*pieces, None):
            if isinstance(piece, str):
                text += piece
                continue
            if text:
                yield PromptSegment(tokens=TokenRun(token_ids=self._tokenizer.encode(text)))
            if piece is not None:
                yield PromptSegment(span=piece)
            text = ""


def _left_open(
    turns: list[Turn], media_count: int, render: Callable[[list[Turn]], list[str]]
) -> list[str]:
    """Marks the end of the last turn's text, and drops all that the template writes after it."""
    last, mark = turns[-1], f"{MEDIA_MARK} "
    if last.reasoning and not last.parts:
        text, marked = last.reasoning, last._replace(reasoning=last.reasoning + mark)
    else:
        text = last.parts[-1].get("text", "") if last.parts else ""
        marked = last._replace(parts=[*last.parts, {"type": "text", "text": mark}])
    *texts, after = render([*turns[:-1], marked])
    if len(texts) != media_count + 1:
        raise InvalidRequest(
            "This model's chat template does not show the end of the last message, so it cannot "
            "be continued. If it has only reasoning, add content.",
            param="continue_final_message",
        )
    if text[-1:].isspace() and not after.startswith(" "):  # This template trims a message's text.
        texts[-1] = texts[-1].rstrip()
    return texts


def _check_media_roles(
    turns: list[Turn], media: list[list[Layout]], render: Callable[[list[Turn]], list[str]]
) -> None:
    """Many templates show media only in user messages. Names the first message that fails."""
    candidates = [
        i for i, turn in enumerate(turns) if turn.role not in ("user", "tool") and media[i]
    ]

    def loses_media(last: int) -> bool:
        """Whether the template drops media, ignoring non-user messages after index `last`."""
        emptied = {i for i in candidates if i > last}
        kept = [turn._replace(parts=[]) if i in emptied else turn for i, turn in enumerate(turns)]
        expected = sum(len(items) for i, items in enumerate(media) if i not in emptied)
        return len(render(kept)) - 1 != expected

    if candidates and not loses_media(-1):
        index = candidates[bisect.bisect_left(candidates, True, key=loses_media)]
        raise InvalidRequest(
            f"messages[{index}] has media, and this model's chat template shows none in a "
            f"{turns[index].role} message. Move it to a user message.",
            param=f"messages[{index}]",
        )


def _page_by_page(content: Sequence[str | Layout]) -> Iterator[str | Layout]:
    """Gives each page of a document a layout of its own, as if it had been sent as an image."""
    for part in content:
        if isinstance(part, str) or not part.pages:
            yield part
            continue
        segments, slot = iter(part.segments), part.slot if part.HasField("slot") else None
        for page in part.pages:
            yield Layout(slot=slot, segments=itertools.islice(segments, page.segment_count))


def _template_part(part: str | Layout) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.HasField("slot"):
        return {"type": part.slot.part_type}
    # The template has no syntax for this kind of media, so its place is marked in the text.
    return {"type": "text", "text": MEDIA_MARK}


def _message_content(message: Message, index: int, layouts: Iterator[Layout]) -> list[str | Layout]:
    """Returns a message's texts and layouts. If the text has IMAGE_TOKENs, the images go there."""
    content = [next(layouts) if part.HasField("media") else part.text for part in message.parts]
    images = [p for p in content if isinstance(p, Layout) and p.kind == MEDIA_KIND_IMAGE]
    marks = sum(part.count(IMAGE_TOKEN) for part in content if isinstance(part, str))
    if not images or not marks:
        return [part for part in content if part != ""]
    if marks != len(images):
        raise InvalidRequest(
            f"messages[{index}] has {marks} {IMAGE_TOKEN} markers for {len(images)} images. "
            "Give one for each image, or none.",
            param=f"messages[{index}]",
        )
    moved: list[str | Layout] = []
    for part in content:
        if isinstance(part, str):
            first, *others = part.split(IMAGE_TOKEN)
            moved.append(first)
            for following in others:
                moved += [images.pop(0), following]
        elif part.kind != MEDIA_KIND_IMAGE:
            moved.append(part)
    return [part for part in moved if part != ""]
