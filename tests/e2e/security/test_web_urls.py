"""Every host that is dialled here is a server on loopback that the test started."""

import asyncio
import gzip
import itertools
import json
import ssl
import time
from functools import partial

import pytest
import trustme

import tandem
from tandem_core.errors import InvalidRequest, StartupError
from tandem_gateway.media.urls.web import WebFetcher
from tests.e2e.security.guarded import SIGNATURE
from tests.e2e.security.origin import Origin
from tests.support.media.drawing import encoded
from tests.support.messages import clip, image, scene, user, video
from tests.support.tiers.cluster import body_of, eventually
from tests.support.tiers.forking import WithEnvironment

PNG = encoded(scene(910), "PNG")
LIMIT = "limit of 3,000,000 bytes"


def at(url, kind="image_url", **options):
    return {"type": kind, kind: {"url": url, **options}}


def refusal_of(server, *urls):
    """The message, after checking that both protocols refuse alike."""
    error = server.refusal(user(*map(at, urls)))
    with server.client() as client, pytest.raises(tandem.TandemError) as raised:
        client.ask("?", *urls)
    assert raised.value.code == error["code"]
    assert error["message"].startswith("messages[0].content[")
    return error["message"]


def test_media_by_url_is_answered_as_its_bytes_are_on_both_protocols(guarded, origin):
    film = clip(911)
    picture_url, film_url = f"{origin.serving(PNG)}?{SIGNATURE}", origin.serving(lambda: [film])
    fetched = guarded.ask(user(at(picture_url), at(film_url, "video_url", num_frames=3), "What?"))
    assert (
        fetched.tokens == guarded.ask(user(image(PNG), video(film, num_frames=3), "What?")).tokens
    )
    assert any(request.path.endswith(SIGNATURE) for request in origin.requests[-2:])

    async def awaiting(*media):
        async with guarded.client(kind=tandem.AsyncClient) as client:
            return await client.ask("What?", *media, max_tokens=24, ignore_eos=True)

    for first in (picture_url, PNG):
        answer = asyncio.run(awaiting(first, tandem.Media(film_url, num_frames=3)))
        assert list(answer.choices[0].token_ids) == fetched.tokens
    with guarded.client() as client:
        assert client.tokenize("?", picture_url) == client.tokenize("?", PNG)


def test_a_url_is_fetched_once_a_request_and_never_from_a_cache(guarded, origin):
    pictures = iter([PNG, encoded(scene(912, (64, 32)), "PNG")])
    message = user(*[at(origin.serving(lambda: [next(pictures)]))] * 3)
    first, second = guarded.ask(message)["media"], guarded.ask(message)["media"]
    assert first == first[:1] * 3 != second


def test_neither_the_key_nor_a_cookie_is_passed_on(guarded, origin):
    url = origin.serving(status=307, location=origin.serving(PNG), set_cookie="who=alice")
    guarded.ask(user(at(url)))
    with guarded.client() as client:
        client.tokenize("?", url)
    for request in origin.requests[-4:]:
        assert set(request.headers) == {"Host", "Accept", "Accept-Encoding", "User-Agent"}


def test_an_unlisted_host_is_not_called_directly_or_through_redirects(guarded, origin, unlisted):
    hidden = unlisted.serving(PNG)
    for url in (
        hidden,
        origin.redirecting(hidden),
        origin.redirecting(origin.redirecting(hidden.removeprefix("http:"), 308), 301),
        f"{unlisted.url}#@{origin.address}/",
        f"{unlisted.url}?@{origin.address}/",
    ):
        assert f"is at {unlisted.address}, which this server does not" in refusal_of(guarded, url)
    assert "user name" in refusal_of(guarded, f"{origin.url}@{unlisted.address}/0")
    asked = len(origin.requests)
    assert refusal_of(guarded, origin.serving(PNG), hidden).startswith("messages[0].content[1]")
    assert unlisted.requests == [] and len(origin.requests) == asked


def test_redirects_are_few_and_stay_on_the_web(guarded, origin, media):
    url = origin.serving(PNG)
    for _ in range(5):
        url = origin.redirecting(url.removeprefix(origin.url))
    guarded.ask(user(at(url)))
    assert "more than 5 times" in refusal_of(guarded, origin.redirecting(url))
    (media / "target.png").write_bytes(PNG)
    to_disk = origin.redirecting((media / "target.png").as_uri())
    assert "redirects to one that does not start with http" in refusal_of(guarded, to_disk)


@pytest.mark.parametrize(
    ("response", "complaint"),
    [
        ({"body": b"", "content_length": 3_000_001, "then_stall": True}, LIMIT),
        ({"body": partial(itertools.repeat, bytes(65536))}, LIMIT),
        ({"body": gzip.compress(bytes(10**7), 1), "content_encoding": "gzip"}, "Content-Encoding"),
        ({"body": PNG[:100], "content_length": len(PNG)}, "failed: peer closed connection"),
        ({"body": b"", "content_length": "many"}, "failed"),
        ({"body": b"private words", "status": 403}, "answered with status 403."),
        ({"body": PNG, "status": 206}, "status 206"),
        ({"status": 302}, "status 302"),
        ({"status": 302, "location": "http://x.test:y/"}, "malformed"),
        ({"body": b""}, "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_response_is_refused_with_its_cause(guarded, origin, response, complaint):
    message = refusal_of(guarded, f"{origin.serving(**response)}?{SIGNATURE}")
    assert complaint in message and "private" not in message and SIGNATURE not in message


def test_the_limit_is_for_all_of_a_requests_urls_together(guarded, origin, media):
    padded = PNG.ljust(1_600_000, b"\0")
    (media / "padded.png").write_bytes(padded)
    url = origin.serving(padded)
    guarded.ask(user(at(url), at(url)))
    assert LIMIT in refusal_of(guarded, url, (media / "padded.png").as_uri())
    many = (at(f"{url}?{number}") for number in range(1025))
    assert "over the limit of 1024" in guarded.refusal(user(*many))["message"]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_hanging_up_stops_the_download_and_frees_its_disk(guarded, origin, protocol):
    url, before = origin.serving(lambda: [bytes(100_000)], then_stall=True), origin.hang_ups
    with guarded.client() as client:
        with guarded.calling(user(at(url))) if protocol == "http" else client.stream("?", url):
            eventually(lambda: any(file.stat().st_size for file in guarded.spooled()))
        eventually(lambda: origin.hang_ups > before and not guarded.spooled())


@pytest.mark.parametrize("url", ["", "photo.png", "ftp://x.invalid/", "http://", "http:/\ud800"])
def test_what_is_no_usable_url_is_the_callers_fault(guarded, url):
    body, kind = json.dumps(body_of([user(at(url))], {})), {"content-type": "application/json"}
    response = guarded.http.post("/tokenize", content=body, headers=kind)
    assert response.json()["error"]["message"].startswith("messages[0].content[0]: The URL ")


def test_nothing_is_fetched_or_read_unless_the_operator_allows_it(server, client, unlisted, media):
    (media / "off.png").write_bytes(PNG)
    for url in (unlisted.serving(PNG), (media / "off.png").as_uri()):
        assert "does not fetch URLs or read paths" in server.refusal(user(at(url)))["message"]
        with pytest.raises(tandem.InvalidRequest, match="--allowed-media-domains"):
            client.ask("?", url)
    assert unlisted.requests == []


def _trickle():
    while True:
        yield b"."
        time.sleep(0.05)


@pytest.mark.slow
def test_https_is_verified_time_is_capped_and_no_proxy_is_used(tiers, server, unlisted, tmp_path):
    def origin_of(authority):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        return Origin(context)

    (known := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.crt")
    variables = {"SSL_CERT_FILE": str(tmp_path / "ca.crt"), "NO_PROXY": "", "no_proxy": ""}
    variables |= dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), unlisted.url)
    with origin_of(known) as good, origin_of(trustme.CA()) as bad, Origin() as plain:
        start = partial(
            tiers.gateway,
            server,
            prepare=WithEnvironment(variables),
            allowed_media_domains=f"{good.address}, {bad.address},{plain.address}",
        )
        fetching, hasty = start(files_gb=0.001), start(url_timeout=1)
        for origin in (good, plain):
            assert fetching.ask(user(at(origin.serving(PNG)))).tokens
        assert "CERTIFICATE_VERIFY" in fetching.refusal(user(at(bad.serving(PNG))))["message"]
        over_the_disk = user(*(at(plain.serving(bytes(600_000))) for _ in range(2)))
        assert "--files-gb" in fetching.refusal(over_the_disk, status=429)["message"]
        before = len(plain.requests) - plain.hang_ups
        slow = user(
            at(plain.serving(_trickle)), at(good.serving(then_stall=True, content_length=1))
        )
        assert "--url-timeout" in hasty.refusal(slow, status=504)["message"]
        # A stalled gateway can run out of time before it has called at all.
        eventually(lambda: len(plain.requests) - plain.hang_ups <= before)
    assert "failed" in fetching.refusal(user(at(plain.url)))["message"]
    assert "reads no file: URLs" in fetching.refusal(user(at(tmp_path.as_uri())))["message"]
    assert unlisted.requests == []


# `check_url` only reads the text. Nothing below is looked up or dialled.
LISTED = "Media.Test, *.cdn.test, store.test:9000, *.edge.test:80, [0:0::1]:81, xn--bcher-kva.test"


@pytest.mark.parametrize(
    "url",
    [
        *("http://media.test/a", "HTTPS://MEDIA.test:443", "https://a.b.cdn.test/"),
        *("https://store.test:9000/", "http://a.edge.test", "http://[::1]:81/"),
        "http://bücher.test/",
    ],
)
def test_a_listed_host_is_allowed(url):
    assert WebFetcher(LISTED).check_url(url).host


@pytest.mark.parametrize(
    "url",
    [
        *("http://a.media.test", "http://media.test.other.test", "http://notmedia.test"),
        *("http://cdn.test", "http://acdn.test", "http://.cdn.test", "http://a.cdn.test.x.test"),
        *("http://media.test:81", "http://media.test:0", "http://media.test:443"),
        *("http://store.test", "https://a.edge.test", "http://[::1]"),
        *("http://other.test/.cdn.test", "http://other.test\\.cdn.test", "http://x%00.cdn.test"),
        *("http://other.test\\@media.test", "http://media.test\r\n.x.test", "http://xn--.test"),
    ],
)
def test_a_host_that_only_looks_listed_is_refused(url):
    with pytest.raises(InvalidRequest):
        WebFetcher(LISTED).check_url(url)


@pytest.mark.parametrize(
    "listed", ["*", "*.", "*a.test", "*.0.0.1", "a.test,", "http://a.test", "a.test/x", "a:65536"]
)
def test_a_list_that_could_be_misread_stops_the_start(listed):
    with pytest.raises(StartupError, match="--allowed-media-domains takes"):
        WebFetcher(listed)
