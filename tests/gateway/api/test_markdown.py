"""The route that renders the chat page's Markdown."""

import pytest

WIDE_TABLE = "|a" * 250 + "\n" + "|-" * 250 + "\n" + "x\n" * 250


def render(server, text, label="text/markdown"):
    return server.http.post("/page/markdown", content=text, headers={"content-type": label})


def test_each_block_comes_with_its_first_line(server):
    assert render(server, "Hi <b>\n\n\n- `a`").json() == [
        {"line": 0, "html": "<p>Hi &lt;b&gt;</p>"},
        {"line": 3, "html": "<ul>\n<li><code>a</code></li>\n</ul>"},
    ]


@pytest.mark.parametrize(
    ("text", "label", "status"),
    [
        ("a" * 70_000, "text/markdown", 413),
        (WIDE_TABLE, "text/markdown", 400),
        ("a", "text/plain", 415),
    ],
    ids=["long", "wide table", "form"],
)
def test_costly_text_and_other_sites_forms_are_refused(server, text, label, status):
    assert render(server, text, label).status_code == status
