"""An alert is the probability of yes."""

import math

import pytest

from tandem import Answer, Choice, Logprob, Usage
from tandem.batch import BatchError
from tandem.batch.questions.alerts import probability, prompt_for_alert
from tests.tandem.batch.jobs import lines, pictures


def token(piece, **likely):
    """`likely` has the probability of each of the top tokens. An underscore is a space."""

    def logprob(text, share, top=()):
        piece = text.replace("_", " ").encode()
        return Logprob(token_id=hash(piece), piece=piece, logprob=math.log(share), top=top)

    top = tuple(logprob(text, share) for text, share in likely.items())
    return logprob(piece, likely.get(piece, 1e-9), top)


@pytest.mark.parametrize(
    ("written", "reasoning_tokens", "expected"),
    [
        ([token("_Yes", _Yes=0.3, _The=0.3, _No=0.1, yes=0.1, _N=0.1, _Nobody=0.1)], 0, 0.8),
        ([token("_", _=0.9, _Yes=0.1), token("No", No=0.75, Yes=0.25)], 0, 0.25),
        ([token("Yes", Yes=1), token("end"), token("No", No=0.9, Maybe=0.1)], 2, 0),
        ([token("Y", Y=0.6, no=0.2), token("es")], 0, 0.75),
        ([token("Yes", There=0.9)], 0, None),
        ([token("Yes", Yes=1)], 1, None),
    ],
)
def test_yes_is_weighed_against_no_at_the_answers_first_word(written, reasoning_tokens, expected):
    counts = dict.fromkeys(["prompt", "completion", "cached", "image", "video"], 0)
    usage = Usage(
        **{f"{k}_tokens": v for k, v in counts.items()}, reasoning_tokens=reasoning_tokens
    )
    choice = Choice(text="", token_ids=(), logprobs=tuple(written), finish_reason="stop")
    answer = Answer(
        choices=(choice,), usage=usage, media=(), timings={}, request_id="", fingerprint=""
    )
    assert probability(answer) == expected


@pytest.mark.parametrize("question", ["Is it a dog?", "A dog? Say Yes or No.", "A dog (yes/no)?"])
def test_the_model_is_told_once_to_answer_yes_or_no(question):
    assert prompt_for_alert(question).casefold().count("yes") == 1


def test_an_alert_goes_beside_a_caption_whatever_its_options(caption, output):
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["day"]}}}
    settings = {"alert": {"dog": "Is it a dog?"}, "response_format": schema, "max_tokens": 20}
    report = caption([{"path": "0.png", "alerts": "mine"}], **settings)
    [line] = lines(output)
    assert (line["caption"], line["input_alerts"], report.cut_short) == ('"day"', "mine", 0)
    assert list(line["alerts"]) == ["dog"]
    assert (line["alerts"]["dog"] is None) == any(
        "'dog' has no value" in w for w in line["warnings"]
    )

    assert caption(alert_threshold=0.9, **settings).resumed == 1
    with pytest.raises(BatchError, match="--alert was"):
        caption(**settings | {"alert": {"dog": "Is it a cat?"}})


def test_a_job_may_have_only_alerts(caption, output):
    caption(pictures(1), prompt=None, alert={"dog": "Is it a dog?"})
    [line] = lines(output)
    assert ("caption" in line, line["finish_reason"]) == (False, "stop")
