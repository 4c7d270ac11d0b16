"""A setting is declared once, as a field of its tier's Settings. All else is derived from that."""

import json
import subprocess
import sys
from dataclasses import asdict, fields

import pytest

from tandem import flags
from tandem.cli import commands
from tandem_decoder.settings import Settings as DecoderSettings
from tandem_encoder.settings import Settings as EncoderSettings
from tandem_gateway.settings import Settings as GatewaySettings

SETTINGS = {"gateway": GatewaySettings, "encoder": EncoderSettings, "decoder": DecoderSettings}

# The flags are derived when `tandem` is imported, so this needs a process of its own.
WITH_A_NEW_FIELD = """
import os, sys
from dataclasses import dataclass
from tandem_core.runtime.flags import COUNT, setting
from tandem_decoder import settings

@dataclass(frozen=True, kw_only=True)
class Extended(settings.Settings):
    draft_tokens: int = setting(COUNT, 3, "Tokens to guess ahead.")

settings.Settings = Extended

import tandem
from tandem.cli import commands
from tandem.launcher.supervisor import Child, Supervisor

def parsed(name, *arguments):
    return commands.commands[name].make_context(name, list(arguments)).params

assert parsed("decoder")["draft_tokens"] == 3
assert parsed("serve", "--draft-tokens=5")["draft_tokens"] == 5
assert "draft_tokens" not in parsed("encoder")

passed_on = {}

def record(child, scratch):
    passed_on[child.name] = parsed(*child._arguments).get("draft_tokens")
    if child.name == "decoder":
        raise InterruptedError

Child.start = record
Supervisor._stop_all = lambda _: None
try:
    tandem.launch(sys.argv[1], draft_tokens=7, device="cpu").__enter__()
except InterruptedError:
    pass
assert passed_on == {"gateway": None, "encoder": None, "decoder": 7}, passed_on

os.environ["TANDEM_DRAFT_TOKENS"] = "9"
assert parsed("decoder")["draft_tokens"] == 9
"""


def test_a_new_field_is_a_flag_a_variable_and_a_keyword_and_reaches_its_tier(tiny):
    subprocess.run([sys.executable, "-c", WITH_A_NEW_FIELD, tiny], check=True)


@pytest.mark.parametrize("tier", SETTINGS)
def test_a_tiers_command_fills_every_field_and_the_result_survives_json(tier):
    parsed = commands.commands[tier].make_context(tier, ["a-model"]).params
    settings = SETTINGS[tier](
        **{field.name: parsed[field.name] for field in fields(SETTINGS[tier])}
    )
    assert settings == SETTINGS[tier](model="a-model")
    assert SETTINGS[tier](**json.loads(json.dumps(asdict(settings)))) == settings


def test_tiers_do_not_give_one_flag_of_serve_two_meanings():
    for tier_flags in flags.TIER_COMMANDS.values():
        for flag in tier_flags:
            assert flag.set_by_launcher or flag == flags.SERVING_BY_KEY[flag.key]


def test_the_api_key_is_not_in_the_repr():
    assert "hunter2" not in repr(GatewaySettings(model="a-model", api_key="hunter2"))


def test_the_commands_load_no_heavy_library():
    program = "import sys, tandem.cli; print({'torch', 'fastapi', 'av'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
