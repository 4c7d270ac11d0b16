"""A media option is declared in the proto and in one table. All else is derived from the table."""

import subprocess
import sys
from collections.abc import Sequence
from typing import Literal, get_type_hints

import pytest

from tandem.client.inputs import MediaOptions
from tandem_core.api import media_options
from tandem_core.api.media_options import (
    IMAGE,
    OPTIONS,
    VIDEO,
    Choice,
    Color,
    Number,
    Pages,
    Switch,
)
from tandem_core.errors import InvalidRequest
from tandem_core.v1 import media_pb2 as pb

# The flags and the HTTP models are derived at import, so this needs a process of its own.
WITH_A_NEW_ENTRY = """
from tandem_core.api.media_options import OPTIONS, VIDEO, Http, Number, Option

OPTIONS["frame_step"] = Option(Number("int32", 1), VIDEO, "Help.", Http.ITEM | Http.PROCESSOR)

from tandem.cli import commands
from tandem.client import requests
from tandem_gateway.api.http import schema

assert commands.commands["ask"].make_context("ask", ["Hi", "--frame-step=2"]).params["frame_step"]
assert "frame_step" in requests._CALL_KEYWORDS
assert schema.VideoUrl(url="", frame_step=2).frame_step == 2
models = {name: model for name, model in vars(schema).items() if hasattr(model, "model_fields")}
taking_it = {name for name, model in models.items() if "frame_step" in model.model_fields}
assert taking_it == {"VideoUrl", "FileReference", "ProcessorKwargs", "VideoProcessorKwargs"}
"""


def test_a_new_entry_is_a_flag_an_http_field_and_a_keyword_of_the_client():
    subprocess.run([sys.executable, "-c", WITH_A_NEW_ENTRY], check=True)


def test_the_table_agrees_with_the_proto():
    fields = pb.MediaOptions.DESCRIPTOR.fields_by_name
    assert set(OPTIONS) == set(fields)
    for name, field in fields.items():
        match OPTIONS[name].type:
            case Number(proto_type):
                assert field.type == getattr(field, f"TYPE_{proto_type.upper()}")
            case Choice(enum):
                assert field.enum_type is enum.DESCRIPTOR
            case Color():
                assert field.message_type is pb.Color.DESCRIPTOR
            case Pages():
                assert field.type == field.TYPE_STRING
            case Switch():
                assert field.type == field.TYPE_BOOL


def test_the_clients_typed_dict_agrees_with_the_table():
    def annotation(option):
        match option.type:
            case Number(proto_type):
                return float if proto_type == "double" else int
            case Choice() as choice:
                return Literal[tuple(choice.spellings)]
            case Color():
                return tuple[int, int, int]
            case Pages():
                return str | int | Sequence[int]
            case Switch():
                return bool

    expected = {name: annotation(option) | None for name, option in OPTIONS.items()}
    assert get_type_hints(MediaOptions) == expected, "update MediaOptions in tandem.client.inputs"


@pytest.mark.parametrize(
    ("name", "value", "kind", "message"),
    [
        ("fps", 0, VIDEO, "fps must be 0.000001 or more, or -1 for every frame, not 0.0."),
        ("max_frames", -1, VIDEO, "max_frames must be 1 or more, not -1."),
        ("start_s", float("inf"), VIDEO, "start_s must be 0 or more, not inf."),
        ("reuse_threshold", 256, VIDEO, "reuse_threshold must be at most 255, not 256.0."),
        ("reuse_threshold", float("nan"), VIDEO, "reuse_threshold must be 0 or more, not nan."),
        ("sampling", 9, VIDEO, "sampling must be uniform, keyframes or motion, not 9."),
        ("detail", 9, IMAGE, "detail must be low or high, not 9."),
        (
            "background",
            {"red": 256},
            IMAGE,
            "A background's values must be from 0 to 255, not 256.",
        ),
        ("fps", 1, IMAGE, "fps applies to videos only."),
    ],
)
def test_the_error_for_a_bad_value_says_what_is_valid(name, value, kind, message):
    with pytest.raises(InvalidRequest) as raised:
        media_options.check(pb.MediaOptions(**{name: value}), kind)
    assert (str(raised.value), raised.value.param) == (message, name)
