"""The benchmark has the published shape, and it reports a missed goal."""

import json

import pytest

from benchmarks.gpu_report.models import checkpoints
from benchmarks.hybrid import checkpoint, speed
from tandem_decoder.model.families import architecture_of
from tests.support.models.published import published
from tests.support.models.shapes import without_values


def test_the_checkpoint_has_the_published_shape(tmp_path):
    folder, config = (
        published("Qwen3.5-0.8B"),
        checkpoints.files_of(checkpoint.SHAPE)["config.json"],
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    shapes = {name: list(t.shape) for name, t in checkpoints.layout(checkpoint.SHAPE).items()}
    ours, theirs = (architecture_of(without_values(each, shapes)) for each in (tmp_path, folder))
    assert ours == theirs
    their_config = json.loads((folder / "config.json").read_text())
    assert their_config["vision_config"].items() >= checkpoint.SHAPE.vision.items()


@pytest.mark.parametrize(
    "missed",
    [
        {},
        {speed.OVER_FLOOR: [1.4, 1.6, 1.6]},
        {speed.OVER_TRANSFORMERS: [1.9]},
        {f"{speed.SECOND_QUESTION}, tower s": [0, 0, 0.1]},
    ],
)
def test_a_missed_goal_is_marked(missed, capsys):
    figures = {title: [goal] for title, (*_, goal) in speed.GOALS.items()} | missed
    assert speed.show(figures) == (not missed)
    lines = capsys.readouterr().out.splitlines()
    assert [line[:54].strip() for line in lines if "MISSED" in line] == list(missed)
