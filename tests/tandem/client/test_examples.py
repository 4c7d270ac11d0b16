"""Runs each example in the docs that calls a server. Only the ports are changed."""

import re
import subprocess
import sys

import pytest

from tests import ROOT
from tests.support.messages import clip, scene
from tests.support.tools import program

CALLS = re.compile(r"^(curl|grpcurl) |(OpenAI|Client)\(.*127\.0\.0\.1", re.MULTILINE)
EXAMPLES = [
    pytest.param(language, code, id=f"{page} {number}")
    for page in ("README.md", "docs/api.md", "docs/python.md", "docs/tools.md")
    for number, (language, code) in enumerate(
        re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    )
    if CALLS.search(code)
]


def test_the_readme_shows_curl_openai_and_grpc():
    shown = "".join(example.values[1] for example in EXAMPLES if example.id.startswith("README"))
    assert all(call in shown for call in ("curl ", "OpenAI(", "tandem.Client("))


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_an_example_runs(server, tmp_path, language, code):
    scene().save(tmp_path / "photo.jpg")
    (tmp_path / "clip.mp4").write_bytes(clip())
    code = code.replace("http://127.0.0.1:8000", server.url)
    code = code.replace("127.0.0.1:50051", server.tiers[0].address)
    if language == "sh":
        program(code.split()[0])
    before = server.decoder_state().generated_tokens
    command = [sys.executable if language == "python" else "sh", "-c", code]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.strip(), result.stderr
    assert server.decoder_state().generated_tokens > before or '"id":"file-' in result.stdout
