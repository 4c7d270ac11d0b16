"""Whichever form of content a template was written for, the user's text reaches the prompt."""

import pytest

from tandem_core.checkpoint import Checkpoint
from tandem_core.errors import StartupError
from tandem_core.template import ChatTemplate, Turn

TURNS = [Turn("user", [{"type": "text", "text": text} for text in "AB"]), Turn("assistant", [])]


def template(folder, content):
    (folder / "config.json").write_text("{}")
    source = "{% for turn in messages %}[" + content + "]{% endfor %}"
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(Checkpoint(folder))


@pytest.mark.parametrize(
    "content",
    [
        "{{ '' + turn.content }}",
        "{% for part in turn.content %}{{ part.text }}{% endfor %}",
        "{{ turn.content[0].text.strip() }}",
    ],
    ids=["strings only", "parts only", "first part only"],
)
def test_text_is_given_in_the_form_that_the_template_takes(tmp_path, content):
    assert template(tmp_path, content).render(TURNS) == "[AB][]"


def test_a_template_that_shows_no_text_is_refused_at_the_start(tmp_path):
    with pytest.raises(StartupError, match="leaves out the text"):
        template(tmp_path, "{{ turn.role }}")
