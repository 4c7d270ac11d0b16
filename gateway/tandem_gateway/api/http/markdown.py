"""Renders a model's Markdown for the chat page."""

from markdown_it import MarkdownIt

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Json

# HTML, links and images stay as the model wrote them: text that loads and opens nothing. Without
# "lheading", a line does not turn into a heading for a moment when a list starts below it.
_INERT = ["link", "image", "autolink", "reference", "lheading"]
_MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True}).disable(_INERT)
# Short rows are filled up with empty cells, so a few kilobytes can describe millions of them.
_MAX_TABLE_CELLS = 50_000


def blocks_of(text: str) -> list[Json]:
    """Each top-level block's first line and HTML. The page sends a finished block only once."""
    lines = text.replace("\r", "\n").split("\n")
    if len(lines) * max((line.count("|") for line in lines), default=0) > _MAX_TABLE_CELLS:
        raise InvalidRequest(f"The text may have a table of over {_MAX_TABLE_CELLS:,} cells.")
    blocks, start, tokens = [], 0, _MARKDOWN.parse(text)
    for at, token in enumerate(tokens):
        if style := token.attrs.pop("style", None):  # The page's policy forbids inline styles.
            token.attrs["class"] = str(style).removeprefix("text-align:")
        if token.level == 0 and token.nesting <= 0:
            html = _MARKDOWN.renderer.render(tokens[start : at + 1], _MARKDOWN.options, {})
            blocks.append({"line": (tokens[start].map or [0])[0], "html": html.strip()})
            start = at + 1
    return blocks
