"""What a summary says, with a model whose answers the test chooses."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tandem.batch import BatchError
from tandem.summarize.api import summarize
from tandem.summarize.report import as_text
from tests.tandem.export.stored import ERROR, line, watched, window, write_job


class Model:
    """A client whose tokens are words."""

    def __init__(self, context=8192, write=lambda prompt: "Things happen.", reason="stop"):
        self.prompts, self._context, self._write, self._reason = [], context, write, reason

    def describe(self):
        return SimpleNamespace(name="words", max_model_len=self._context)

    def tokenize(self, prompt, **_):
        return SimpleNamespace(count=len(prompt.split()))

    def map(self, prompts, max_tokens, **_):
        for prompt in prompts:
            assert len(prompt.split()) + max_tokens <= self._context
            self.prompts.append(prompt)
            usage = SimpleNamespace(reasoning_tokens=0)
            yield SimpleNamespace(text=self._write(prompt), finish_reason=self._reason, usage=usage)


@pytest.fixture
def summary(tmp_path):
    def summary(lines, model=None, focus=None, **settings):
        results = write_job(tmp_path / "job.jsonl", lines, **{"window": 5} | settings)
        path = summarize(results, nullcontext(model or Model()), lambda _: None, focus=focus)
        return json.loads(path.read_text())

    return summary


def windows(captions):
    return [window("a", at, len(captions), caption=text) for at, text in enumerate(captions)]


def spans(parts):
    return [(part["start_s"], part["end_s"]) for part in parts]


def test_a_cameras_times_alerts_and_gaps_come_from_its_lines(summary):
    def at(index, **columns):
        start, end = (f"2026-03-01T09:0{n // 6}:{n % 6}0+01:00" for n in (index, index + 1))
        return watched("rtsp://camera/1", index, start_time=start, end_time=end, **columns)

    empty, raised = ({"alerts": {"person": value}} for value in (0.1, 0.9))
    lines = [
        *(at(index, caption="An empty room.", **empty) for index in (0, 1)),
        at(2, caption="A man waits.\x1b[2J", **raised),
        at(3, skipped="still", **raised),
        at(4, caption="An empty room.", **empty),
        *(at(index, skipped="offline") for index in (5, 6)),
        at(7, error=ERROR),
        at(9, skipped="behind"),
    ]
    model = Model()
    [source] = summary(lines, model, column=None, alert={"person": "?"}, prompt="?")["sources"]
    assert spans([source, *source["sections"]]) == [(0, 100), (0, 20), (20, 40), (40, 50)]
    assert (spans(source["alerts"]), source["still_s"]) == ([(20, 40)], 10)
    assert [gap["reason"] for gap in source["gaps"]] == ["offline", "failed", "missing", "behind"]
    [prompt] = model.prompts
    assert prompt.count("An empty room.") == 2

    text = as_text(source)
    assert "09:00:20 to 09:00:40  [person] A man waits.\\x1b[2J" in text
    assert "the camera was offline: 09:00:50 to 09:01:10." in text


def test_every_caption_is_read_whatever_the_context(summary):
    captions = [f"Event n{number} takes place here." for number in range(2000)]
    model = Model(context=64)
    [source] = summary(windows(captions), model)["sources"]
    assert set(captions) <= {text for prompt in model.prompts for text in prompt.splitlines()}
    starts, ends = zip(*spans(source["sections"]), strict=True)
    assert (*starts, 10_000) == (0, *ends)
    assert 1 < len(starts) <= 48
    assert (source["summary"], source["warnings"]) == ("Things happen.", [])


def test_nothing_is_cut_in_silence(summary):
    words = [f"w{number}" for number in range(500)]
    lines = windows([" ".join(words), "Short.", "", "Never written."])[:3]
    lines[1]["finish_reason"] = "length"
    model = Model(context=64, reason="length")
    stored = summary([*lines, line("image"), line("broken", error=ERROR)], model)
    assert set(words) <= set(" ".join(model.prompts).split())
    warnings = " ".join(stored["sources"][0]["warnings"])
    for said in ("in parts: 1", "job's --max-tokens: 1", "by --max-tokens", "empty: 1", "yet: 1"):
        assert said in warnings
    assert "failed as a whole: 2" in stored["warnings"][0]


def test_if_the_model_only_copies_then_sentences_from_all_the_time_are_quoted(summary):
    usual = [
        f"A clerk stands behind the counter {how}. He waits." for how in ("now", "again", "too")
    ]
    captions = [*usual * 30, "A clerk falls behind the counter now. A siren sounds.", *usual * 30]
    model = Model(write=lambda prompt: prompt.splitlines()[1])
    [source] = summary(windows(captions), model)["sources"]
    assert source["quoted"]
    assert "quote captions" in source["warnings"][0]
    assert "A clerk stands" in source["summary"]
    assert "A clerk falls" in source["summary"]

    [source] = summary(windows(captions), model, focus="any siren")["sources"]
    assert "any siren" in model.prompts[-1]
    assert "A siren sounds." in source["summary"]


def test_a_job_with_only_alerts_has_their_times(summary):
    lines = [window("a", n, 3, alerts={"dog": value}) for n, value in enumerate((0, 1, 0))]
    [source] = summary(lines, alert={"dog": "?"})["sources"]
    assert source["sections"] == []
    assert "Alert dog: 0:05 to 0:10." in as_text(source)


def test_what_cannot_be_summarized_is_refused_and_keeps_the_old_file(summary, tmp_path):
    old = summary(windows(["One.", "Two."]))
    with pytest.raises(BatchError, match="has no windows"):
        summary([line("a")], window=None)
    with pytest.raises(BatchError, match="Shorten --prompt"):
        summary(windows(["One.", "Two."]), Model(context=64), focus="word " * 60)
    with pytest.raises(BatchError, match="too few"):
        summary(
            windows([f"n{n}" for n in range(20)]),
            Model(64, lambda _: " ".join(map(str, range(30)))),
        )
    assert json.loads((tmp_path / "job.summary.json").read_text()) == old
