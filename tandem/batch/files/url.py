"""A URL that can be printed without its credentials."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"\s*((?:\w+::)*[a-z][a-z\d+.-]+)://", re.IGNORECASE)
# The second form is a password with a slash in it, which many S3 secrets have.
_LOGIN = re.compile(r"(?<=://)([^/?#]*@|[^/:\[]*:(?!\d*(/|\?|$))[^@]*@)")
# Parameters that S3, Google Cloud Storage, CloudFront and Azure use to sign a URL.
_SIGNED = re.compile(r"(^|&)(x-amz-signature|x-goog-signature|signature|sig)=", re.IGNORECASE)
_SIGNATURE_PART = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|key-pair-id|keyname|policy|expires"
    r"|signature|sig|s[eprstvi]|spr|sip|srt|sk(oid|tid|[estv]))=",
    re.IGNORECASE,
)
_TOKEN_PART = re.compile(r"(\w*token_*|expires?|exp|hmac)=", re.IGNORECASE)
_MEDIA_SUFFIX = re.compile(r"\.(jpe?g|png|gif|webp|avif|heic|tiff?|pdf|mp4|mov|mkv|webm|avi)", re.I)


@dataclass(frozen=True, slots=True, repr=False)
class Url:
    """It has the parts of `Path` that name a file. Only `full` has the credentials."""

    full: str

    def __str__(self) -> str:
        query = r"[?#].*" if self.scheme not in ("s3", "gs") else r"\?.*=.*"
        return re.sub(query, "", _LOGIN.sub("", self.full), flags=re.DOTALL)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __truediv__(self, path: str) -> "Url":
        base, mark, query = self.full.partition("?") if self.is_http else (self.full, "", "")
        host, _, folder = base.partition("://")[2].partition("/")
        added = quote(path, errors="surrogatepass") if self.is_http else path
        joined = posixpath.normpath(posixpath.join("/", folder, added))
        return Url(f"{self.scheme}://{host}{joined}{mark}{query}")

    @property
    def scheme(self) -> str:
        return self.full.partition("://")[0]

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def has_login(self) -> bool:
        return _LOGIN.search(self.full) is not None

    @property
    def host(self) -> str:
        """In an object store, this is the bucket."""
        return str(self).partition("://")[2].partition("/")[0]

    @property
    def key(self) -> str:
        """The path after the host. An object store has no query and no percent-encoding."""
        key = (str(self) if self.is_http else self.full).partition("://")[2].partition("/")[2]
        return unquote(key) if self.is_http else key

    @property
    def name(self) -> str:
        return PurePosixPath(Url(str(self)).key).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "Url":
        """It has no query, because a signature is valid for one file only."""
        return Url(self.full.partition("?")[0] if self.is_http else self.full) / ".."


def as_url(text: str) -> Url | None:
    if "://" not in text or not (match := _SCHEME.match(text)):
        return None
    scheme = match[1].lower()
    scheme = {"s3a": "s3", "gcs": "gs"}.get(scheme, scheme)
    return Url(f"{scheme}://{text[match.end() :].rstrip()}")


def unsigned(text: str) -> str:
    """Removes what changes when a URL is signed again. Jobs store a hash of the result."""
    if (url := as_url(text)) is None or not url.is_http:
        return text
    base, _, query = _LOGIN.sub("", url.full).partition("?")
    parts = query.split("&")
    if _SIGNED.search(query):
        parts = [part for part in parts if not _SIGNATURE_PART.match(part)]
    # In a URL such as /download?token=1f3a, only the token says which file is meant.
    if _MEDIA_SUFFIX.fullmatch(url.suffix):
        parts = [part for part in parts if not _TOKEN_PART.match(part)]
    return f"{base}?{'&'.join(parts)}".removesuffix("?")
