"""The constants that all tiers agree on, and the checks of the messages between tiers."""

import math
from collections.abc import Iterable
from typing import Any

from tandem_core.errors import ContractViolation, InvalidRequest, MediaTooLarge, ModelMismatch
from tandem_core.v1 import layout_pb2 as pb
from tandem_core.v1.decoder_pb2 import PromptSegment
from tandem_core.v1.sampling_pb2 import Sampling

GB = 10**9
BLOCK_TOKENS = 16
MAX_BUFFERED_TOKENS = 4  # A decoder buffers up to this many tokens, and loses them if it crashes.
CHUNK_BYTES = 1 << 20
DIGEST_BYTES = 32
POSITION_AXES = 3
HEARTBEAT_S = 2.0
MAX_FRAMES = 65_536  # In one request, as separate images.
MAX_TOP_LOGPROBS = 20
MAX_SCHEMA_CHARACTERS = 100_000
# For llguidance. If white space is flexible, a model may write only white space until max_tokens.
JSON_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

DTYPES = {
    "float32": pb.D_TYPE_FLOAT32,
    "bfloat16": pb.D_TYPE_BFLOAT16,
    "float16": pb.D_TYPE_FLOAT16,
}


def dtype_name(dtype: pb.DType.ValueType) -> str:
    return next((name for name, known in DTYPES.items() if known == dtype), f"type {dtype}")


def spans_of(layout: pb.Layout) -> list[pb.Span]:
    return [segment.span for segment in layout.segments if segment.HasField("span")]


def rows_of(spans: Iterable[pb.Span]) -> int:
    return sum(span.shape.rows for span in spans)


def length_of(prompt: Iterable[PromptSegment]) -> int:
    return sum(len(segment.tokens.token_ids) + segment.span.shape.rows for segment in prompt)


def bytes_of(shape: pb.EmbeddingShape) -> int:
    return shape.rows * shape.planes * shape.width * (4 if shape.dtype == pb.D_TYPE_FLOAT32 else 2)


def check_span(span: pb.Span) -> None:
    rows = span.shape.rows
    if len(span.handle) != DIGEST_BYTES:
        raise ContractViolation(f"A handle has {len(span.handle)} bytes, not {DIGEST_BYTES}.")
    if rows < 1:
        raise ContractViolation("A span has 0 rows, and needs at least 1.")
    if span.positions and len(span.positions) != POSITION_AXES * rows:
        raise ContractViolation(
            f"A span of {rows} rows has {len(span.positions)} position values, "
            f"not {POSITION_AXES * rows}."
        )


def check_shape(got: pb.EmbeddingShape, wanted: pb.EmbeddingShape, *, by: str) -> None:
    """`by` says where the wanted shape comes from, such as "the layout"."""
    for template, actual, expected in (
        ("{} rows", got.rows, wanted.rows),
        ("{} planes", got.planes, wanted.planes),
        ("width {}", got.width, wanted.width),
        ("{} values", dtype_name(got.dtype), dtype_name(wanted.dtype)),
    ):
        if actual != expected:
            has, needs = template.format(actual), template.format(expected)
            raise ContractViolation(f"An embedding has {has}, but {by} has {needs}.")


def check_frames(count: int) -> None:
    if count > MAX_FRAMES:
        raise MediaTooLarge(
            f"The request has over {MAX_FRAMES:,} frames as separate images, which is the limit. "
            "Send fewer, or send a video file."
        )


def check_fingerprint(encoders: str, decoders: str) -> None:
    if encoders != decoders:
        raise other_fingerprints(encoders, decoders)


def other_fingerprints(encoders: str, decoders: str) -> ModelMismatch:
    return ModelMismatch(
        f"The encoder's model has fingerprint {encoders}, but the decoder's has {decoders}. "
        "Start both with the same model, --dtype and --quantization."
    )


def check_sampling(sampling: Sampling, vocabulary: int) -> None:
    def require(field: str, holds: bool, wanted: str) -> None:
        if not holds and sampling.HasField(field):  # type: ignore[arg-type]
            value = getattr(sampling, field)
            raise InvalidRequest(f"{field} must be {wanted}, not {value:g}.", param=field)

    require("temperature", 0 <= sampling.temperature < math.inf, "0 or more")
    require("top_p", 0 < sampling.top_p <= 1, "from 0 to 1")
    require("top_k", sampling.top_k >= -1, "a count, or 0 or -1 for all tokens")
    require("min_p", 0 <= sampling.min_p <= 1, "from 0 to 1")
    require("presence_penalty", -2 <= sampling.presence_penalty <= 2, "from -2 to 2")
    require("frequency_penalty", -2 <= sampling.frequency_penalty <= 2, "from -2 to 2")
    require("repetition_penalty", 0.01 <= sampling.repetition_penalty <= 100, "from 0.01 to 100")
    require("max_tokens", sampling.max_tokens >= 1, "1 or more")
    top = MAX_TOP_LOGPROBS
    require("top_logprobs", 0 <= sampling.top_logprobs <= top, f"from 0 to {top}")

    most = sampling.max_tokens if sampling.HasField("max_tokens") else math.inf
    if not 0 <= sampling.min_tokens <= most:
        raise InvalidRequest(
            f"min_tokens must be from 0 to max_tokens ({most}), not {sampling.min_tokens}.",
            param="min_tokens",
        )
    for bias in sampling.logit_bias.values():
        if not -100 <= bias <= 100:
            raise InvalidRequest(
                f"A logit_bias must be from -100 to 100, not {bias:g}.", param="logit_bias"
            )
    check_token_ids("logit_bias", sampling.logit_bias, vocabulary)
    check_token_ids("stop_token_ids", sampling.stop_token_ids, vocabulary)
    if sampling.min_tokens and len(set(sampling.stop_token_ids)) == vocabulary:
        raise InvalidRequest("min_tokens cannot be met: every token stops.", param="min_tokens")
    if sampling.json_schema:
        _check_structured_output(sampling)


def _check_structured_output(sampling: Sampling) -> None:
    if len(sampling.json_schema) > MAX_SCHEMA_CHARACTERS:
        raise InvalidRequest(
            f"The JSON schema has {len(sampling.json_schema):,} characters, over the limit of "
            f"{MAX_SCHEMA_CHARACTERS:,}.",
            param="response_format",
        )
    for field in ("min_tokens", "ignore_eos"):
        if getattr(sampling, field):
            raise InvalidRequest(
                f"{field} cannot go with a JSON response_format, which says where the answer ends.",
                param=field,
            )


def check_token_ids(field: str, token_ids: Iterable[int], vocabulary: int) -> None:
    if (largest := max(token_ids, default=0)) >= vocabulary:
        raise InvalidRequest(
            f"{field} has token id {largest}, but this model's end at {vocabulary - 1}.",
            param=field,
        )
