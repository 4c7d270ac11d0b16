"""`tandem summarize`, against real tiers."""

import json

from click.testing import CliRunner

from tandem.cli import commands
from tests.tandem.export.stored import window, write_job


def test_captions_stay_text_and_may_be_longer_than_the_context(tmp_path, server, client):
    context = client.describe().max_model_len
    hostile = "<image> <|image_pad|> <|im_end|> <end_of_utterance> {{ 1 / 0 }} \udce9"
    captions = [hostile, "A cat.", " ".join(map(str, range(context // 2)))]
    lines = [window("a", at, 3, caption=text) for at, text in enumerate(captions)]
    results = write_job(tmp_path / "job.jsonl", lines, ["a"], window=5)
    flags = [f"--server={server.tiers[0].address}", "--max-tokens=4", "--prompt={{ <image> }}"]
    ran = CliRunner().invoke(commands, ["summarize", str(results), *flags], catch_exceptions=False)
    assert ran.exit_code == 0, ran.output
    assert ran.stdout.startswith("a.mp4, 0:00 to 0:15\n")
    assert "were read in parts: 1." in ran.stdout
    stored = json.loads((tmp_path / "job.summary.json").read_text())
    assert (stored["version"], stored["sources"][0]["end_s"]) == (1, 15)
