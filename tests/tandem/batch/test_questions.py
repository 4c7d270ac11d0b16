"""Templates, several questions about a row, and options from columns."""

import random

import pytest

from tandem.batch import BatchError
from tandem_core.errors import Overloaded
from tests.support.messages import clip
from tests.tandem.batch.jobs import SHORT_CAPTIONS, command, ids, lines, pictures, run, write_rows

OPTIONS = {name: value for name, value in SHORT_CAPTIONS.items() if name != "prompt"}
QUESTIONS = {"what": "What is it?", "where": "Where is this place?", "why": "Why?"}


@pytest.fixture
def sent(proxy, monkeypatch):
    """The text of each question about a file."""
    texts, real = [], proxy._relay

    def relay(method, requests, context):
        def noting():
            for request in requests:
                for message in request.completion.messages[-1:]:
                    texts.extend(part.text for part in message.parts[1:])
                yield request

        return real(method, noting(), context)

    monkeypatch.setattr(proxy, "_relay", relay)
    return texts


@pytest.mark.parametrize(
    ("template", "columns", "prompt"),
    [
        ("Is it {title}?", {"title": "{id} {{ %s"}, "Is it {id} {{ %s?"),
        ('{{"a": {n}}} {Clip Title}', {"n": 1.5, "clip_title": "猫"}, '{"a": 1.5} 猫'),
        ("{json.tags} {ok}", {"json": {"tags": ["é", 2]}, "ok": False}, '["é", 2] false'),
        ("{a.b}, {empty}.", {"a.b": "flat", "a": {"b": "deep"}, "empty": ""}, "flat, ."),
        ("Briefly: {prompt}", {"prompt": "Why?"}, "Briefly: Why?"),
    ],
)
def test_a_template_is_filled_in_once(caption, proxy, sent, template, columns, prompt):
    caption([pictures(1)[0] | columns], via=proxy.address, prompt=None, prompt_template=template)
    assert sent == [prompt]


def test_a_special_token_in_a_cell_is_text(caption, client, folder, output):
    titles = ["x", "<image>", "<end_of_utterance>"]
    rows = [{"id": n, "path": "0.png", "title": title} for n, title in enumerate(titles)]
    caption(rows, prompt=None, prompt_template="{title}")
    plain, *special = (line["usage"] for line in sorted(lines(output), key=lambda each: each["id"]))
    for usage in special:  # As a special token, it would be one token, as "x" is.
        assert usage["prompt_tokens"] > plain["prompt_tokens"]
        assert usage["image_tokens"] == plain["image_tokens"]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"prompt_template": "{titel}"}, r"uses \{titel\}.*'id', 'path'"),
        ({"prompt_template": "{path.__class__}"}, "no row .* has a value"),
        ({"prompt_template": 'As {"a": 1}'}, r"write \{\{ or \}\}"),
        ({"prompt_template": "{"}, "cannot be read"),
        ({"prompt_template": "{path}", "prompt": "Hi"}, "not both"),
        ({"ask": {"path": "Where?"}}, "column 'path' already"),
        ({"ask": {"usage": "How?"}}, "another use"),
        ({"ask": {"caption": "How?"}, "prompt": "Hi"}, "another use"),
        ({"ask": {"a": " "}}, "needs a name and a prompt"),
        ({"ask": ["a=b"]}, "must be a dict"),
        ({"prompt": "Hi", "limit": 0}, "--limit must be"),
    ],
)
def test_questions_that_cannot_work_are_refused(caption, folder, settings, named):
    with pytest.raises(BatchError, match=named):
        caption(pictures(2), **{"prompt": None} | settings)
    assert not list(folder.glob("out*"))


def test_a_row_without_a_value_fails_alone_until_it_has_one(caption, output, errors):
    titles = ["a", None, float("nan")]
    rows = [row | {"title": title} for row, title in zip(pictures(3), titles, strict=True)]
    settings = {"prompt": None, "prompt_template": "{title}?"}
    caption(rows, **settings)
    assert (ids(output), ids(errors)) == ([0], [1, 2])
    assert all("no value for {title}" in line["error"]["message"] for line in lines(errors))
    rows[0]["note"] = "This does not change its question."
    rows[1]["title"] = "b"
    caption(rows, **settings)
    assert ids(output) == [0, 1]


def test_each_question_has_its_column_and_the_tower_runs_once(caption, client, folder, output):
    (folder / "new.mp4").write_bytes(clip(random.getrandbits(32)))
    report = caption([{"path": "new.mp4", "caption": "mine"}], prompt=None, ask=QUESTIONS)
    [line] = lines(output)
    alone = {name: client.ask(q, folder / "new.mp4", **OPTIONS) for name, q in QUESTIONS.items()}
    assert {name: line[name] for name in QUESTIONS} == {n: a.text for n, a in alone.items()}
    assert len({line[name] for name in QUESTIONS}) > 1
    assert (line["caption"], report.captioned) == ("mine", 1)
    assert line["finish_reasons"] == {name: answer.finish_reason for name, answer in alone.items()}
    usage = line["usage"]
    assert usage["prompt_tokens"] == sum(answer.usage.prompt_tokens for answer in alone.values())
    assert usage["cached_tokens"] >= 2 * alone["why"].usage.video_tokens


def test_a_refused_question_is_sent_again_alone(caption, proxy, sent, output):
    def refuse_the_second(*_):
        if len(proxy.requested_files) == 2:
            raise Overloaded("Full.", retry_after_s=0.001)

    proxy.before = refuse_the_second
    caption(pictures(1), via=proxy.address, ask={"why": "Why?"})
    assert sent == ["Describe it.", "Why?"]
    assert {"caption", "why"} < lines(output)[0].keys()
    with pytest.raises(BatchError, match="--ask was"):
        caption(ask={"why": "How?"})


def test_options_come_from_the_cells_of_a_csv(caption, folder, output, errors, client):
    (source := folder / "in.csv").write_text(
        "id,path,Num Frames,fps,max_tokens,system,choices\n"
        "0,clip.mp4,3.0,,2,Be brief.,\n"
        "1,clip.mp4,,1,,,\n"
        '2,0.png,5,,20,,"[""day"", ""night""]"\n'
        "3,clip.mp4,many,,,,\n"
    )
    caption(source=source, options_from_columns=True, ignore_eos=None)
    first, second, third = sorted(lines(output), key=lambda line: line["id"])
    assert [len(line["timestamps_s"]) for line in (first, second, third)] == [3, 5, 0]
    counted = client.tokenize("Describe it.", folder / "clip.mp4", system="Be brief.", num_frames=3)
    assert (first["usage"]["prompt_tokens"], first["usage"]["completion_tokens"]) == (
        counted.count,
        2,
    )
    assert third["caption"] in ("day", "night")
    assert "Line 5: The column num_frames has 'many'" in lines(errors)[0]["error"]["message"]

    source.write_text(source.read_text().replace("3.0", "4"))
    caption(source=source, options_from_columns=True)
    assert len(lines(output)[-1]["timestamps_s"]) == 4


def test_what_looks_like_a_feature_is_warned_of_with_its_flag(address, folder, output):
    source = write_rows(folder / "in.jsonl", [{"path": "clip.mp4", "title": "a", "num_frames": 5}])
    given = [source, "--prompt=First", "--ask=why=Is 1+1=2?"]
    ran = run(command(*given, output=output, server=address, prompt="Describe {title}"))
    assert ran.returncode == 0, ran.stderr
    for flag in ("use --ask", "use --prompt-template", "--options-from-columns: num_frames"):
        assert flag in ran.stderr
    [line] = lines(output)
    assert (len(line["timestamps_s"]), "why" in line) == (2, True)


def test_a_limit_takes_the_first_rows_and_a_full_run_takes_the_rest(caption, folder, output):
    for _ in range(2):
        caption(pictures(5), limit=2)
        assert ids(output) == [0, 1]
    caption()
    caption(limit=1)
    assert ids(output) == [0, 1, 2, 3, 4]
    assert len((folder / "out.order.tsv").read_text().splitlines()) == 5
