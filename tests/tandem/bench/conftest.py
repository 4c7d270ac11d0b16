import json

import pytest
from click.testing import CliRunner

from tandem.cli import commands
from tandem.process import lifecycle
from tests.tandem.bench.fake_server import FakeServer


@pytest.fixture
def fake_server():
    with FakeServer() as serving:
        yield serving


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command in this process, to save its start-up. The JSON is in `.results`."""
    monkeypatch.setattr(lifecycle, "set_up_logging", lambda *_: None)
    monkeypatch.setattr(lifecycle, "interrupt_on_termination", lambda: None)

    def run(*arguments, status=0, **flags):
        (saved := tmp_path / "results.json").unlink(missing_ok=True)
        usual = {"num_prompts": 2, "output_len": 4, "num_warmups": 0, "result_filename": saved}
        spelled = []
        for name, value in (usual | flags).items():
            flag = "--" + name.replace("_", "-")
            spelled.append(flag if value is True else f"{flag}={value}")
        ran = CliRunner().invoke(
            commands, ["bench", *map(str, arguments), *spelled], catch_exceptions=False
        )
        assert ran.exit_code == status, ran.output
        ran.results = json.loads(saved.read_text()) if saved.exists() else None
        return ran

    return run
