"""Whole jobs whose files are on a web server or a real S3 server."""

import io
import json
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pandas as pd
import pytest

from tandem.batch.errors import BatchError, BatchStopped
from tandem.batch.files import locations
from tandem.batch.files.storage import Storage
from tests.support.messages import clip
from tests.support.patience import eventually
from tests.support.servers.stores import KEY, SECRET
from tests.support.tiers.cluster import PATIENCE_S, TANDEM
from tests.support.tiers.ports import free_ports
from tests.tandem.batch.jobs import command, ids, lines, run, write_rows


def rows_of(urls):
    return [{"id": number, "path": url} for number, url in enumerate(urls)]


def upload(s3, folder, prefix, total):
    return s3.put({f"{prefix}/{n}.png": (folder / f"{n}.png").read_bytes() for n in range(total)})


def test_each_kind_of_url_gives_the_local_files_caption(caption, s3, web, folder, output, errors):
    (file := folder / "a b.png").write_bytes(web.files["0.png"])
    [stored] = s3.put({"kinds/why? 100% #1+é.png": web.files["0.png"]})
    signed = s3.fs.url(upload(s3, folder, "kinds", 1)[0])
    good = ["0.png", stored, signed, f"{web.url}/0.png", file.as_uri(), f"file://{file}"]
    bad = ["s3://clips/gone.png", "s3://no-bucket/0.png", f"{web.url}/page.png?sig=hunter2"]
    caption(rows_of(good + bad))
    assert [line["path"] for line in sorted(lines(output), key=lambda line: line["id"])] == good
    assert len({line["caption"] for line in lines(output)}) == 1
    messages = {line["id"]: json.dumps(line["error"]) for line in lines(errors)}
    assert "s3://clips/gone.png does not exist" in messages[6]
    assert "s3://no-bucket/0.png does not exist" in messages[7]
    assert f"{web.url}/page.png" in messages[8]
    assert "hunter2" not in messages[8]


def test_a_media_root_is_saved_without_its_credentials(caption, web, output):
    def root(secret, path=""):
        return f"{web.url.replace('//', f'//ann:{secret}@')}/{path}?sig={secret}"

    web.script = lambda _, query: None if query.startswith("sig=hunter") else 403
    assert caption(rows_of(["0.png"]), media_root=root("hunter2")).captioned == 1
    assert "hunter2" not in output.with_suffix(".job.json").read_text()
    assert caption(rows_of(["0.png", "1.png"]), media_root=root("hunter3")).captioned == 2
    with pytest.raises(BatchError, match=f"--media-root was {web.url}/ and is now {web.url}/b "):
        caption(media_root=root("hunter3", "b"))


def test_expired_urls_stop_the_job_and_fresh_ones_resume_it(caption, web, output, errors):
    def signed(signature):
        return rows_of(f"{web.url}/{n}.png?Expires={signature}&Signature=s" for n in range(40))

    web.script = lambda *_: 403 if web.requests.total() > 25 else None
    with pytest.raises(BatchError, match="sign the URLs again") as raised:
        caption(signed(1), concurrency=2)
    assert raised.type is BatchError
    web.script = lambda _, query: 403 if "Expires=1" in query else None
    before = lines(output)
    assert before
    assert not errors.exists() or not lines(errors)
    caption(signed(2))
    assert ids(output) == list(range(40))
    assert lines(output)[: len(before)] == before
    web.script = lambda *_: 403
    assert caption().captioned == 40, "a finished job needs no valid URL"


def test_a_dead_host_and_a_forbidden_file_fail_only_their_rows(caption, web, output, errors):
    """The dead host's rows come first, and are more than the job reads ahead."""
    [port] = free_ports(1)
    web.script = lambda path, _: 403 if path == "1.png" else None
    dead = [f"http://127.0.0.1:{port}/{n}.png" for n in range(20)]
    rows = rows_of(dead + [f"{web.url}/{n}.png" for n in range(4)])
    for retry_failed in (False, True):
        caption(rows, concurrency=2, retry_failed=retry_failed)
        assert ids(errors) == [*range(20), 21]
        assert ids(output) == [20, 22, 23]


def test_a_replaced_object_is_done_again(caption, s3, folder, output):
    caption(rows_of(upload(s3, folder, "replaced", 2)))
    s3.put({"replaced/1.png": (folder / "5.png").read_bytes()})
    assert caption().changed == 1
    assert ids(output) == [0, 1]


def test_a_listing_has_all_of_its_pages(s3):
    names = sorted(f"{n % 3}/{n}.txt" for n in range(1010))
    s3.put({f"many/{name}": b"" for name in names} | {"many-more/0.txt": b""})
    assert list(locations.walk(locations.parse("s3://clips/many"))) == names
    found = locations.glob(locations.parse("s3://clips/many/*/99?.txt"))
    assert sorted(url.name for url in found) == [f"{n}.txt" for n in range(990, 1000)]


def test_an_outage_in_mid_job_fails_no_row(caption, s3, folder, output, caplog, monkeypatch):
    rows = rows_of(upload(s3, folder, "outage", 60))
    lease, numbers = Storage.lease, count()

    def lease_and_kill(*arguments):
        if next(numbers) == 20:
            s3.kill()
        return lease(*arguments)

    monkeypatch.setattr(Storage, "lease", lease_and_kill)
    # Only the first outage is longer than the limit.
    with pytest.raises(BatchStopped, match="--outage-timeout"):
        caption(rows, concurrency=2, outage_timeout=0)
    s3.start()
    caplog.clear()
    numbers = count()
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(caption, concurrency=2)
        try:
            eventually(lambda: "s3://clips does not answer" in caplog.text or job.done())
        finally:
            s3.start()
        assert job.result().failed == 0
    assert "does not answer" in caplog.text
    assert ids(output) == list(range(60))


@pytest.mark.parametrize(
    "wrong", [{"AWS_SECRET_ACCESS_KEY": "hunter2"}, {"AWS_ACCESS_KEY_ID": "hunter2"}]
)
def test_wrong_keys_stop_the_job(caption, s3, folder, errors, monkeypatch, wrong):
    rows = rows_of(upload(s3, folder, "keys", 2))
    with monkeypatch.context() as patch, pytest.raises(BatchError, match="credentials") as raised:
        patch.setenv(*next(iter(wrong.items())))
        caption(rows)
    assert raised.type is BatchError
    assert not any(secret in str(raised.value) for secret in (KEY, SECRET, "hunter2"))
    assert not errors.exists() or not lines(errors)
    assert caption().captioned == 2


def test_the_next_run_removes_what_a_killed_job_had_fetched(address, web, folder, output, scratch):
    source = write_rows(folder / "in.jsonl", rows_of(f"{web.url}/{n}.png" for n in range(3)))
    web.script = lambda path, _: "stall" if path == "2.png" else None
    arguments = command(source, output=output, server=address)
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as job:
        try:
            eventually(lambda: web.requests["2.png"] and list(scratch.glob("*/*.png")))
        finally:
            job.kill()
    assert list(scratch.iterdir())
    web.script = lambda *_: None
    assert run(arguments).returncode == 0
    assert ids(output) == [0, 1, 2]
    assert not list(scratch.iterdir())


def test_a_prefix_a_glob_and_a_manifest_may_be_on_the_store(caption, s3, folder):
    upload(s3, folder, "top/a b", 2)
    with tarfile.open(fileobj=(shard := io.BytesIO()), mode="w") as tar:
        for name in ("0.png", "1.png"):
            tar.add(folder / name, name)
    s3.put({"top-tars/0.tar": shard.getvalue(), "top/in.csv": b"path\na b/0.png\na b/1.png\n"})
    s3.put({"top/a b/@eaDir/0.png": b"", "top/a b/.hidden.png": b""})
    answers = set()
    for number, source in enumerate(["top/a b", "top/*/[01].png", "top/in.csv", "top-tars/*.tar"]):
        output = folder / f"out{number}.jsonl"
        assert caption(source=f"s3://clips/{source}", to=output).captioned == 2
        answers.add(tuple(sorted(line["caption"] for line in lines(output))))
    assert len(answers) == 1


def test_the_input_may_be_one_signed_file(caption, s3, folder, output):
    [url] = upload(s3, folder, "one", 1)
    assert caption(source=s3.fs.url(url)).captioned == 1
    assert KEY not in output.read_text() + output.with_suffix(".job.json").read_text()


@pytest.mark.slow
def test_parquet_of_s3_rows_is_killed_resumed_and_exported(s3, proxy, folder, output):
    urls = s3.put({f"whole/{number}.mp4": clip(number) for number in range(12)})
    pd.DataFrame({"id": range(12), "video": urls}).to_parquet(source := folder / "in.parquet")
    questions = "--ask=place=Where is it?", "--ask=people=Who is there?"
    arguments = command(source, *questions, output=output, server=proxy.address, prompt=False)
    released = threading.Event()
    # The seventh row's first answer is lost with the job.
    proxy.before = lambda *_: len(proxy.requested_files) > 13 and released.wait(PATIENCE_S)
    with subprocess.Popen([*arguments, "--concurrency=1"]) as job:
        try:
            eventually(lambda: len(proxy.requested_files) > 13)
        finally:
            job.kill()
            released.set()
    assert len(before := lines(output)) == 6
    assert run(arguments).returncode == 0
    assert lines(output)[:6] == before
    assert run([*TANDEM, "export", output, folder / "out.parquet"]).returncode == 0
    frame = pd.read_parquet(folder / "out.parquet")
    assert (frame["id"].tolist(), frame["video"].tolist()) == (list(range(12)), urls)
    assert frame[["place", "people"]].notna().all(axis=None) and frame["error"].isna().all()
