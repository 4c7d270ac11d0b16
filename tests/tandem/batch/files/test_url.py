import pytest

from tandem.batch.files.url import as_url, unsigned


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://ann:p@ss@host/a.png?sig=secret#part", "https://host/a.png"),
        (" HTTP://host:80/a@2x.png\n", "http://host:80/a@2x.png"),
        ("http://[::1]:80/a@2x.png", "http://[::1]:80/a@2x.png"),
        ("s3://KEY:se/cr+et@bucket/a.png", "s3://bucket/a.png"),
        ("s3a://bucket/a.png?X-Amz-Signature=secret", "s3://bucket/a.png"),
        ("gs://bucket/why? #1.png", "gs://bucket/why? #1.png"),
    ],
)
def test_a_url_prints_without_its_credentials(text, shown):
    assert str(as_url(text)) == shown
    assert repr(as_url(text)) == f"Url({shown!r})"


def test_a_relative_path_keeps_the_query_of_a_root_but_not_that_of_a_manifest():
    assert (as_url("https://h/set?sig=1") / "a #1.png").full == "https://h/set/a%20%231.png?sig=1"
    assert (as_url("https://h/set/in.csv?sig=1").parent / "a.png").full == "https://h/set/a.png"
    assert (as_url("s3://b/set/") / "../a b.png").full == "s3://b/a b.png"


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("a.png?X-Amz-Date=1&versionId=7&X-Amz-Signature=2", "a.png?versionId=7"),
        ("a?AWSAccessKeyId=k&Signature=s&Expires=1&x-amz-security-token=t", "a"),
        ("a.png?X-Goog-Credential=c&X-Goog-Signature=s", "a.png"),
        ("a.png?sv=1&se=2&sp=r&sr=b&sig=3", "a.png"),
        ("a.mp4?width=9&token=1&expires=2", "a.mp4?width=9"),
        ("download?token=1", "download?token=1"),
        ("get.php?sp=1&id=2", "get.php?sp=1&id=2"),
    ],
)
def test_only_the_signature_is_left_out_of_a_key(text, kept):
    assert unsigned(f"https://host/{text}") == f"https://host/{kept}"
