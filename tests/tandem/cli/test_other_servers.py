"""Command lines of vLLM and LMDeploy, given to `tandem serve`."""

import json
import logging
import os
import re
import shlex
from collections import Counter
from unittest import mock

import click
import pytest
from click.testing import CliRunner

from tandem.cli.other_servers import rules, table
from tandem.cli.serve import serve
from tandem_core.errors import StartupError
from tests import ROOT
from tests.support.messages import image, scene, user
from tests.support.tiers.cluster import body_of
from tests.tandem.cli.test_serve import serving

PAGE = (ROOT / "docs/migrating.md").read_text()


def context_of(line):
    return serve.make_context("serve", shlex.split(line))


def settings_of(line):
    return context_of(line).params


def refusal_of(line):
    with pytest.raises(click.UsageError) as raised:
        context_of(line)
    return raised.value.message


def rows_under(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if "`" in line]
    return [[re.findall("`(.*?)`", cell) for cell in row] for row in rows if row]


def test_the_pages_commands_parse():
    vllm, lmdeploy = map(settings_of, re.findall("^tandem serve (.*)", PAGE, re.MULTILINE))
    assert (vllm["max_model_len"], vllm["max_videos"], vllm["port"]) == (32768, 0, 8000)
    assert (lmdeploy["model"], lmdeploy["max_model_len"]) == ("OpenGVLab/InternVL3-8B", 8192)


@pytest.mark.parametrize("row", rows_under("Translated"), ids=lambda row: row[2][0])
def test_the_pages_translations_are_true(row):
    vllm, lmdeploy, [ours] = row
    model = "" if "MODEL" in ours else "MODEL "
    assert settings_of(model + ours) != settings_of(model)
    for theirs in vllm + lmdeploy:
        assert settings_of(model + theirs) == settings_of(model + ours)


def test_the_pages_accepted_flags_change_nothing_and_are_logged():
    section = PAGE.partition("## Accepted")[2].partition("## Refused")[0]
    examples = re.findall("`(.*?)`", section)
    assert len(examples) > 5
    for example in examples:
        context = context_of(f"{example} MODEL")
        assert context.params == settings_of("MODEL")
        assert example.split()[0] in context.obj.notes[0]


def test_the_pages_refused_flags_are_all_listed_at_once():
    examples = [example for flags, _ in rows_under("Refused") for example in flags]
    message = refusal_of(f"MODEL {' '.join(examples)} --port 0 --max-modle-len 8 --dtype int3")
    for example in [*examples, "--port", "--dtype"]:
        assert re.search(f"{example.split()[0]}[,:]", message)
    assert "--max-modle-len: There is no such flag. Did you mean --max-model-len?" in message


def test_no_name_has_two_meanings():
    lists = table.ALWAYS, *table.UNNEEDED.values(), *table.REFUSED.values()
    names = Counter(rules.split(entry)[0] for each in lists for entry in each.split())
    names.update(table.ALIASES.keys())
    names.update({rules.split(entry)[0] for entry in table.CONVERTED} | rules.own_flags().keys())
    assert [name for name, count in names.items() if count > 1] == []


def test_every_flag_that_a_reason_recommends_exists():
    reasons = " ".join([*table.UNNEEDED, *table.REFUSED])
    named = set(re.findall(r"--[a-z-]+", reasons)) - {"--enforce-eager"}
    assert named <= rules.own_flags().keys()


def test_help_has_only_tandems_own_flags():
    shown = CliRunner().invoke(serve, ["--enable-lora", "--help"]).output
    assert set(re.findall(r"^  (?:--\S+, )?(--[\w-]+)", shown, re.MULTILINE)) <= {
        *rules.own_flags(),
        "--help",
        "--tp",
    }
    assert "--max-model-len" in shown


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("M --max_model_len=25.6k -tp=2", "M --max-model-len 25600 --tp 2"),
        ("M --tensor-parallel 2 --gpu-memory-util .5", "M --tp 2 --gpu-memory-utilization .5"),
        ("M --max-model-len -1 --no-enforce-eager -O3 -cc.mode=3 -pp 1 --seed 0", "M"),
        ("--enable-chunked-prefill True --no-enable-lora --no-trust-remote-code M", "M"),
        ("M --tokenizer M --generation-config auto --allow-methods '*' --role Hybrid", "M"),
        ("api_server M --log-level WARNING", "M --port 23333 --log-level warning"),
        ("M --limit-mm-per-prompt image=4,video=0", "M --max-images 4 --max-videos 0"),
        ("""M --limit-mm-per-prompt '{"video": {"count": 1, "width": 9}}'""", "M --max-videos 1"),
        ("M --limit_mm_per_prompt.image=2 --limit-mm-per-prompt.audio 0", "M --max-images 2"),
        (
            "M --media-io-kwargs.video.num_frames -1 --media-io-kwargs.video.fps=0.5",
            """M --media-io-kwargs '{"video": {"num_frames": -1, "fps": 0.5}}'""",
        ),
        ("M --allowed-media-domains a.test b.test", "M --allowed-media-domains a.test,b.test"),
        (
            """M --lora-modules '{"name": "a", "path": "p"}'""",
            "M --adapter p --served-model-name a",
        ),
        ("M --revision v2 --tokenizer-revision v2 --max-lora-rank 64", "M --revision v2"),
        ("M --encoders 1 -dp 3", "M --decoders 3"),
        ("M --device-ids 0,1 --kv-cache-dtype auto", "M --device cuda:0,cuda:1"),
    ],
)
def test_forms_that_the_other_parsers_take(theirs, ours):
    assert settings_of(theirs) == settings_of(ours)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--served-model-name a,b M", {"served_model_name": "a,b", "served_model_aliases": None}),
        ("--api-key -k_1 M --port 1 --port 2", {"api_key": "-k_1", "port": 2, "model": "M"}),
        ("--api-key k1,k2 M --quantization int8", {"api_key": "k1,k2", "quantization": "int8"}),
        ("--deterministic -- -M", {"deterministic": True, "model": "-M"}),
        ("api_server", {"model": "api_server", "port": 8000}),
    ],
)
def test_tandems_own_command_lines_keep_their_meaning(line, expected):
    context = context_of(line)
    assert expected.items() <= context.params.items() and not context.obj.notes


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("M --enable-auto-tool-choice=false", "cannot turn it off"),
        ("M --enforce-eager=maybe", "takes no value"),
        ("M --session-len --tp 2", "--session-len: It needs a value"),
        ("M --max-model-len 1.5K0", "not a valid integer"),
        ("M --limit-mm-per-prompt.images 2", "not 'images'"),
        ("M --limit-mm-per-prompt.image -1", "not in the range"),
        ("M --limit-mm-per-prompt image=1 --limit-mm-per-prompt.video 1", "no place for video"),
        ("M --cache-max-entry-count 200", "over 1"),
        ("M --allow-methods GET", "every method"),
        ("M --tokenizer other", "from the model's folder"),
        ("M --lora-modules a=p --served-model-name b", "only the merged model"),
        ("M --revision v2 --tokenizer-revision main", "all files from --revision"),
        ("M --ssl", "SSL_CERTFILE"),
        ("M --max-num 4", "no such flag"),
        ("M --model N", "There must be one"),
        ("--served-model-name a b M", "Put MODEL before"),
        ("M --config missing.yaml", "No such file"),
    ],
)
def test_a_value_that_cannot_be_honoured_is_refused(line, words):
    assert words in refusal_of(line)


def test_a_config_file_is_read_and_the_command_line_wins(tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        "model: N\nport: 1\nmax_model_len: 8k\nserved-model-name: [a, b]\nenforce-eager: true\n"
        "enable-lora: false\nlimit-mm-per-prompt: {image: 2}\nrevision: null\n"
    )
    same = "--max-model-len 8000 --served-model-name a b --enforce-eager --max-images 2"
    assert settings_of(f"--config {config}") == settings_of(f"N --port 1 {same}")
    assert settings_of(f"M --port 2 --config={config}") == settings_of(f"M --port 2 {same}")
    for text, words in (
        ("port: [1, 2]\ngrpc: true", "not a list.\n  --grpc: "),
        ("port: 1\napi-key: [hunter2", "not valid YAML at line 2"),
        ("- hunter2", "flag: value"),
    ):
        config.write_text(text)
        message = refusal_of(f"M --config {config}")
        assert words in message and "hunter2" not in message


def test_variables_are_set_and_no_secret_is_logged(caplog):
    line = "M --hf-token hunter2 --download-dir /models --otlp-traces-endpoint grpc://jaeger:4317"
    with mock.patch.dict(os.environ, VLLM_API_KEY="hunter2"), caplog.at_level(logging.INFO):
        context_of(line).obj.apply("M")
        assert (os.environ["HF_TOKEN"], os.environ["HF_HUB_CACHE"]) == ("hunter2", "/models")
        assert os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] == "http://jaeger:4317"
    assert "VLLM_API_KEY" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize("method", ["awq_marlin", "gptq", "compressed-tensors", "fp8"])
def test_a_format_is_checked_against_the_checkpoint(tiny, tmp_path, method):
    translation = context_of(f"M -q {method}").obj
    with pytest.raises(StartupError, match="is not quantized"):
        translation.apply(str(tiny))
    for key in ("quantization_config", "compression_config"):
        (tmp_path / "config.json").write_text(json.dumps({key: {"bits": 4}}))
        translation.apply(str(tmp_path))


@pytest.mark.slow
def test_a_pasted_line_serves(tiny, tmp_path):
    line = """--served_model_name a b --api-key k1 k2 --dtype half --max-model-len 2K -tp 1
        --limit-mm-per-prompt.image 1 --enforce-eager --trust-remote-code --log-level INFO
        --cache-max-entry-count 0.001"""
    with serving(tiny, tmp_path, *line.split()) as served:
        served.http.headers["Authorization"] = "Bearer k2"
        served.wait_until_ready()
        picture = image(scene(), detail="low")
        one, two = (
            served.http.post("/v1/chat/completions", json=body_of([user(*parts)], {"model": "b"}))
            for parts in ([picture], [picture, picture])
        )
        assert (one.json()["model"], two.status_code) == ("a", 400)
        assert served.http.get("/ready").json()["max_model_len"] == 2048
    assert "--trust-remote-code: Not used." in served.log.read_text()
