"""Separates a camera's URL from its secrets. Users type passwords without percent-encoding."""

import re
from urllib.parse import quote

_END = r"(:\d*)?(?=[/?#]|\Z)"
_HOST = re.compile(rf"(\[[\w:.%]+\]|[\w.-]+){_END}")
_ADDRESS = re.compile(rf"(\[[\w:.%]+\]|\d+\.\d+\.\d+\.\d+|localhost){_END}")
# A relay such as go2rtc takes the camera's own URL as a parameter, with its login.
_INNER_URL = re.compile(r"[/=]\w+://")
_INNER_LOGIN = re.compile(r"(://|%3A%2F%2F)[^/]*?(?::|%3A).*(?:@|%40)", re.IGNORECASE)
_PARAMETER = re.compile(r"[/?&;][\w.-]+=")
_NEXT_PARAMETER = r"[&;][\w.-]+=|_(?:channel|stream)="
_KEY = r"(?:(?<=[/?&;_,])|(?<=%26)|(?<=%3F))"
# A password can have any character, so it ends only where another parameter starts.
_PASSWORD = re.compile(
    rf"{_KEY}((?:[a-z.-]*(?:pass(?:w(?:or)?d|code|phrase)?|pwd|psw|pswd|secret)|loginpas|pas|pw|pin)"
    rf"\d?(?:=|%3D)).*?(?={_NEXT_PARAMETER}|\Z)",
    re.IGNORECASE | re.DOTALL,
)
# Two forms that some cameras use: _password=x_channel=1, and u=admin&p=x.
_SHORT_FORMS = re.compile(r"(_password=).*?(?=_channel=)|([?&]u(?:ser)?=[^&]*&p=).*?(?=&\w+=|\Z)")
# A token's time limit changes whenever the token does.
_TOKEN = (
    r"(?:[a-z.-]*(?:token[a-z]*|auth[a-z]*|key|sig|signature|credentials?|session(?:-?id)?|hash)"
    r"|jwt|sid|hmac|md5|hdnts|hdnea|policy|exp|expires?|x-(?:amz|goog)-[a-z-]+)_*="
)
_QUERY_TOKEN = re.compile(rf"{_KEY}({_TOKEN})[^&]*", re.IGNORECASE)
_PATH_TOKEN = re.compile(rf"{_KEY}({_TOKEN})[^&/]*", re.IGNORECASE)


def name_of(url: str) -> str:
    """It keeps the parameters that tell cameras apart, such as channel=1."""
    scheme, _, rest = _split(url)
    rest = _SHORT_FORMS.sub(r"\1\2***", _INNER_LOGIN.sub(r"\1", rest))
    path, mark, query = _PASSWORD.sub(r"\1***", rest).partition("?")
    path, query = _PATH_TOKEN.sub(r"\1***", path), _QUERY_TOKEN.sub(r"\1***", mark + query)
    return f"{scheme}://{path}{query}"


def for_ffmpeg(url: str) -> str:
    scheme, login, rest = _split(url)
    if scheme.startswith("http"):  # There, FFmpeg drops all that follows a #.
        rest = _PASSWORD.sub(lambda found: found[0].replace("#", "%23"), rest)
    login = quote(login, safe="%:", errors="surrogateescape") + "@" if login else ""
    return f"{scheme}://{login}{rest.replace(' ', '%20')}"


def has_host(url: str) -> bool:
    return _HOST.match(_split(url)[2]) is not None


def _split(url: str) -> tuple[str, str, str]:
    """Returns the scheme, the login, and all from the host on."""
    scheme, _, text = url.partition("://")
    if inner := _INNER_URL.search(text):
        _, login, rest = _split(f"{scheme}://{text[: inner.start() + 1]}")
        return scheme, login, rest + text[inner.start() + 1 :]
    if _ADDRESS.match(text) or re.match(r"[^:@/]*/", text):
        return scheme, "", text
    # Both a password and a path can have an @. The login ends at the one that a host follows.
    ends = [at.end() for at in re.finditer("@", text) if _HOST.match(text, at.end())]
    end = next((end for end in ends if _ADDRESS.match(text, end)), 0)
    if not end:
        starts = [0] * bool(_HOST.match(text)) + ends
        # A host that parameters follow is the real one, as in camera/?password=a@b.
        in_doubt = (s for s in starts if _PARAMETER.search(text[s:].partition("@")[0]))
        end = next(in_doubt, ends[-1] if ends else 0)
    return scheme, text[: max(end - 1, 0)], text[end:]
