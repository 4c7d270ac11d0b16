from urllib.parse import unquote, urlsplit

import pytest

from tandem.batch.errors import BatchError
from tandem.watch.sources.follow import source_of

PASSWORDS = [
    "secret",
    "p@ss",
    "p/ss",
    "p#ss",
    "p?ss",
    "12/34",
    "a@b.c/d",
    "p:s s",
    "p&ss",
    "@",
    "é",
]


@pytest.mark.parametrize("password", PASSWORDS)
@pytest.mark.parametrize("host", ["10.0.0.7:554", "camera", "camera.local:8554", "[::1]:554"])
@pytest.mark.parametrize("user", ["admin", "me@example.com"])
def test_a_login_is_sent_but_not_named(user, password, host):
    source = source_of(f"rtsp://{user}:{password}@{host}/live?channel=1")

    assert source.name == f"rtsp://{host}/live?channel=1"
    sent = urlsplit(source.location)
    assert (unquote(sent.username), unquote(sent.password)) == (user, password)
    assert source.location.endswith(f"@{host}/live?channel=1")
    assert source.location not in repr(source)


@pytest.mark.parametrize("password", PASSWORDS)
@pytest.mark.parametrize(
    "form",
    [
        "http://camera/videostream.cgi?user=admin&pwd={}&channel=1",
        "http://camera/stream?u=admin&p={}",
        "http://camera:81/video?loginuse=admin&loginpas={}",
        "http://camera.local:8080/flv?app=bcs&Password={}",
        "rtsp://10.0.0.7:554/user=admin&password={}&channel=1&stream=0.sdp",
        "rtsp://camera:554/user=admin_password={}_channel=1_stream=0.sdp",
    ],
)
def test_a_password_in_the_path_or_query_is_masked(form, password):
    assert source_of(form.format(password)).name == form.format("***")


@pytest.mark.parametrize(
    "form",
    [
        "https://host/a.m3u8?token={0}&id=4",
        "https://host/a.m3u8?id=4&access_token={0}&Expires={0}",
        "https://host/a.m3u8?X-Amz-Signature={0}&api_key={0}",
        "https://host/token={0}/door/index.m3u8",
        "rtsp://host/live?auth={0}",
    ],
)
def test_a_token_is_masked(form):
    assert source_of(form.format("YWRtaW46MTE=")).name == form.format("***")


@pytest.mark.parametrize("relay", ["127.0.0.1:1984", "relay", "relay:1984"])
@pytest.mark.parametrize("login", ["", "me:p@ss@"])
@pytest.mark.parametrize(
    ("form", "inner_login"),
    [
        ("/stream?src=rtsp://{}10.0.0.7:554/1&w=9", "admin:p@s/s@"),
        ("/stream?src=rtsp%3A%2F%2F{}camera%2F1", "admin%3Ap%40ss%40"),
        ("/rtsp://{}camera/1", "admin:secret@"),
    ],
)
def test_a_relay_gets_the_cameras_login_but_the_name_does_not(relay, login, form, inner_login):
    source = source_of(f"http://{login}{relay}{form.format(inner_login)}")

    assert source.name == f"http://{relay}{form.format('')}"
    assert source.location.endswith(f"{relay}{form.format(inner_login)}")


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://camera/cam/realmonitor?channel=2&subtype=0",
        "rtsp://10.0.0.7:554/live@2x",
        "rtsp://camera/door@home",
        "http://camera:8080/video?owner=me@example.com",
        "http://camera/mjpg/video.cgi?fps=5&p=1&keyframes=1&compression=30",
    ],
)
def test_a_url_without_secrets_is_its_own_name(url):
    source = source_of(url)
    assert source.name == source.location == url


@pytest.mark.parametrize(
    "text",
    [
        *("admin:hunter2@camera/1", "rtsp:/admin:hunter2@camera", "rtmp://admin:hunter2@camera/1"),
        *("rtsp://admin:hunter2", "rtsp://admin:hunter2@", "camera/video?pwd=hunter2", ""),
        "rtsp://admin:hunter2@camera/a\r\nb",
        *(f"rtsp://127.0.0.1/1{mark}rtsp://admin:hunter2@camera/2" for mark in " ,;"),
    ],
)
def test_a_mistyped_url_is_refused_without_its_password(text):
    with pytest.raises(BatchError) as error:
        source_of(text)
    assert "hunter2" not in str(error.value)
