"""The fields of other servers and clients: those that Tandem drops, refuses or renames."""

from typing import Any

from pydantic_core import PydanticCustomError

# A hint for a provider's prompt cache. Tandem caches every prefix.
CACHE_HINTS = frozenset({"cache_control", "prompt_cache_breakpoint"})
# `uuid` is vLLM's cache key, and Tandem's is a hash of the bytes. LangChain adds the others.
PART_LABELS = CACHE_HINTS | {"uuid", "id", "index", "annotations"}

# These are for bookkeeping, caching, scheduling or speed. None can change an answer.
IGNORED_IN_BODY = CACHE_HINTS | {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "storage_routing"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
    *("request_id", "session_id", "priority", "stream_interval", "guided_decoding_backend"),
}

# Each field with the values that have no effect, and the advice for any other value.
_TOOLS = "Use tools, tool_choice and tool_calls, which replaced it"
_BEAMS = "Tandem has no beam search. For several answers, use n"
_TRUNCATION = "Tandem never cuts a prompt. Count it with /tokenize, and shorten it"
_GRAMMARS = "Give a JSON schema, a regular expression or a list of choices"
_SPACING = "JSON is always on one line, with a space after each comma and colon"
_LOOPS = "Use repetition_penalty or max_tokens"
_IDS = "Use return_token_ids"
Refusals = dict[str, tuple[tuple[object, ...], str]]
REFUSED_IN_BODY: Refusals = {
    "functions": (([],), _TOOLS),
    "function_call": (("none", "auto"), _TOOLS),
    "modalities": ((["text"],), "The models write only text"),
    "audio": ((), "The models write only text"),
    "web_search_options": ((), "Tandem runs no tools. Offer a function in tools"),
    "moderation": ((), "Tandem has no moderation model"),
    "best_of": ((1,), _BEAMS),
    "use_beam_search": ((False,), _BEAMS),
    "length_penalty": ((1,), _BEAMS),
    "echo": ((False,), "Put the text of your last message before the answer yourself"),
    "include_stop_str_in_output": ((False,), "The token_ids of return_token_ids include it"),
    "add_special_tokens": ((False,), "The chat template adds the special tokens"),
    "spaces_between_special_tokens": ((True, False), ""),
    "do_preprocess": ((True,), "The chat template is always used"),
    "chat_template": ((), "A server has one chat template. Set chat_template_kwargs"),
    "documents": (([],), "Put them in a message, or in chat_template_kwargs"),
    "input_ids": ((), "Send messages"),
    "truncate_prompt_tokens": ((), _TRUNCATION),
    "truncation_side": (("left", "right"), _TRUNCATION),
    "thinking_token_budget": ((-1,), "max_tokens limits the reasoning and the answer together"),
    "bad_words": (([],), "Give their tokens a logit_bias of -100"),
    "allowed_token_ids": (([],), "Use guided_choice, or give them a logit_bias of 100"),
    "repetition_detection": ((), _LOOPS),
    "repetition_ngram_size": ((0,), _LOOPS),
    "repetition_ngram_threshold": ((0,), _LOOPS),
    "prompt_logprobs": ((), "Only the answer's tokens have logprobs"),
    "logprob_token_ids": (([],), "Use top_logprobs"),
    "return_logprob": ((False,), "Use logprobs"),
    "return_tokens_as_token_ids": ((False,), _IDS),
    "return_prompt_text": ((False,), _IDS),
    "return_token_offsets": ((False,), _IDS),
    "return_token_strs": ((False,), ""),
    "return_routed_experts": ((False,), ""),
    "watermarking": ((False,), ""),
    "vllm_xargs": (({},), ""),
    "extra_body": (({},), "Put its fields in the body itself"),
    "guided_grammar": ((), _GRAMMARS),
    "structural_tag": ((), _GRAMMARS),
    "guided_whitespace_pattern": ((), _SPACING),
}
REFUSED_IN_STRUCTURED_OUTPUTS: Refusals = {
    "grammar": ((), _GRAMMARS),
    "structural_tag": ((), _GRAMMARS),
    "whitespace_pattern": ((), _SPACING),
    "disable_additional_properties": ((False,), "Set additionalProperties in the schema"),
}
REFUSED_IN_MESSAGE: Refusals = {
    "function_call": ((), _TOOLS),
    "refusal": (("",), "Put the text in content"),
    "images": (([],), "Put each in content, as an image_url part"),
    "thinking_blocks": (([],), "Put the text in reasoning_content"),
    "reasoning_details": (([],), "Put the text in reasoning_content"),
    "prefix": ((False,), "Set continue_final_message"),
}
_SIZES = "Set min_pixels and max_pixels, which apply to an image or to each frame"
REFUSED_IN_MEDIA: Refusals = {
    "resized_height": ((), _SIZES),
    "resized_width": ((), _SIZES),
    "total_pixels": ((), "Set max_media_tokens for the request"),
    "min_frames": ((), "Set num_frames"),
}
REFUSED_IN_PROCESSOR: Refusals = REFUSED_IN_MEDIA | {
    "do_resize": ((True,), f"Media is always resized to fit the model. {_SIZES}"),
    "do_image_splitting": ((), "Set max_dynamic_patch, where 1 means no splitting"),
    "crop_to_patches": ((), "Set max_dynamic_patch, where 1 means no splitting"),
}
_SIZE_KEYS = {"shortest_edge", "longest_edge", "min_pixels", "max_pixels"}

_PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("image_url", "image", "input_image"), "image_url"),
    **dict.fromkeys(("video_url", "video", "input_video"), "video_url"),
    "file": "file",
}
# The names in Qwen's examples.
_OPTION_NAMES = {
    "nframes": "num_frames",
    "sample_fps": "fps",
    "video_start": "start_s",
    "video_end": "end_s",
}


def standard_part(given: Any) -> Any:
    """Rewrites a content part in OpenAI's form, with its options inside the URL object.

    vLLM also takes a plain string, and a part with no type. Qwen and transformers write
    {"type": "image", "image" or "url": ...}, with the options beside the URL.
    """
    if isinstance(given, str):
        return {"type": "text", "text": given}
    if not isinstance(given, dict) or given.get("type") == "text":
        return given
    part = {name: value for name, value in given.items() if value is not None}
    named = part.pop("type", None) or next((key for key in _PART_TYPES if key in part), None)
    if not isinstance(named, str) or not (kind := _PART_TYPES.get(named)):
        return given
    if kind == "text":
        return part | {"type": kind}
    key = next((key for key in (named, kind, "url") if key in part), None)
    if key is None:
        return {"type": kind}
    content = part.pop(key)
    if not isinstance(content, dict):
        content = {"file_data" if kind == "file" else "url": content}
    merged: dict[str, Any] = {}
    for name, value in (*content.items(), *part.items()):
        name = _OPTION_NAMES.get(name, name)
        if value is None or name in PART_LABELS:
            continue
        if merged.setdefault(name, value) != value:
            raise refused(name, "is given twice, with different values")
    return {"type": kind, kind: merged}


def standard_processor_kwargs(given: Any) -> Any:
    """Rewrites transformers' `size`, and Qwen's list with the `fps` of each video."""
    if not isinstance(given, dict):
        return given
    kwargs = {name: value for name, value in given.items() if value is not None}
    if isinstance(rates := kwargs.get("fps"), list):
        if any(rate != rates[0] for rate in rates):
            raise refused("fps", "has several rates. Put each in its video_url object")
        kwargs["fps"] = rates[0] if rates else None
    size = kwargs.pop("size", {})
    if not (isinstance(size, dict) and size.keys() <= _SIZE_KEYS):
        raise refused("size", "may have only shortest_edge and longest_edge")
    return size | kwargs


def refused(name: str, reason: str) -> PydanticCustomError:
    name = name.encode(errors="replace").decode()[:100]
    return PydanticCustomError("refused_field", "{reason}", {"field": name, "reason": reason})
