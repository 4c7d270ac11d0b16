"""PDFs and TIFFs of several pages, through every API and command."""

import json
import subprocess

import pytest
from PIL import Image

import tandem
from tandem.client.requests import Request
from tandem_core.v1 import gateway_pb2 as pb
from tests.support.media.documents import document, written_pdf
from tests.support.media.drawing import Upload, encoded, number_on, numbered
from tests.support.messages import data_url, image, scene, user
from tests.support.tiers.cluster import PATIENCE_S, TANDEM, eventually

PICTURES = [scene(1, (160, 120)), scene(2, (64, 200)), scene(3, (90, 90))]
TIFF, PDF = document(PICTURES, "TIFF"), document(PICTURES)
BRIEF = {"max_tokens": 3}


def run(*arguments, **options):
    command = [*TANDEM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, **options)


@pytest.mark.parametrize("data", [TIFF, PDF], ids=["TIFF", "PDF"])
def test_a_document_is_answered_as_if_each_page_were_an_image(server, tmp_path, data):
    pages = Upload(tmp_path / "document", data).pages()
    apart = server.ask(user("See", *map(image, pages), "and say."), **BRIEF)
    whole = server.ask(user("See", image(data), "and say."), cache_salt="whole", **BRIEF)
    assert (whole["prompt_token_ids"], whole.bits) == (apart["prompt_token_ids"], apart.bits)
    [seen] = whole["media"]
    assert (seen["pages"], seen["page_count"]) == ([1, 2, 3], 3)
    assert seen["tokens"] == sum(each["tokens"] for each in apart["media"])


def test_pages_are_picked_in_every_api(server, api, client):
    expected = server.ask(user(image(PICTURES[0]), image(PICTURES[2]), "?"), **BRIEF).text
    uploaded = api.files.create(file=("scan.tiff", TIFF), purpose="user_data")
    for part in (
        image(TIFF, pages="1,3"),
        {"type": "file", "file": {"file_data": data_url(TIFF, "image/tiff"), "pages": [1, 3]}},
        {"type": "file", "file": {"file_id": uploaded.id, "pages": "3,1"}},
    ):
        reply = server.ask(user(part, "?"), **BRIEF)
        assert (reply.text, reply["media"][0]["pages"]) == (expected, [1, 3])
    api.files.delete(uploaded.id)
    answer = client.ask("?", tandem.Media(TIFF, pages="1,3"), pages=2, temperature=0, **BRIEF)
    assert (answer.text, answer.media[0].pages) == (expected, (1, 3))
    assert [each.pages for each in client.tokenize("?", PDF, TIFF, pages=2).media] == [(2,), (2,)]


def test_bad_pages_are_refused_with_the_items_name(client):
    for pages, cause in (("2-9", "the document has 3"), ("two", "such as 1-3,7"), ("", "such as")):
        with pytest.raises(tandem.InvalidRequest, match=rf"report\.pdf: .*{cause}"):
            client.tokenize("?", tandem.Media(PDF, name="report.pdf", pages=pages))


def test_the_page_limit_is_for_the_whole_request(client):
    long = written_pdf(*["/MediaBox[0 0 9 9]"] * 255)
    with pytest.raises(tandem.MediaTooLarge, match="258 pages, over the limit of 256"):
        client.tokenize("?", PDF, long)


def as_an_older_encoder(replies):
    for reply in replies:
        for layout in reply.plan.layouts:
            layout.ClearField("pages")
        yield reply


def test_an_older_encoder_is_passed_over_or_named_but_never_drops_pages(meddled, tiers, server):
    old, meddler = meddled
    meddler.on_encode = as_an_older_encoder
    assert "too old to take pages" in str(old.refusal(user(image(TIFF, pages="2"))))

    newer = tiers.start("encoder", server.model)
    mixed = tiers.gateway(server, encoder=f"{meddler.address},{newer.address}")
    eventually(lambda: mixed.http.get("/ready").json()["encoders"] == 2)
    for salt in "abcdefgh":  # The salt changes which encoder is tried first.
        body = {"messages": [user(image(TIFF, pages="2"))], "cache_salt": salt}
        assert mixed.http.post("/tokenize", json=body).json()["media"][0]["pages"] == [2]


def test_the_client_notices_a_gateway_that_drops_pages():
    from_older_gateway = pb.ChatResponse(started=pb.Started(media=[{"tokens": 1}]))
    Request("?", [TIFF], {}).check_options_were_used(from_older_gateway)
    with pytest.raises(tandem.InvalidRequest, match="too old"):
        Request("?", [TIFF], {"pages": "2"}).check_options_were_used(from_older_gateway)


def test_ask_inspect_and_bench_take_a_pdf(server, tiny, tmp_path):
    (file := tmp_path / "a.pdf").write_bytes(document([numbered(n) for n in (1, 2, 3)]))
    flags = [file, "--pages=2-3", "--detail=low"]
    address = f"--server={server.tiers[0].address}"
    assert "pages 2-3 of 3" in run("ask", "?", *flags, address, "--max-tokens=1").stderr

    inspected = run("inspect", *flags, f"--model={tiny}", "--json", "--save-frames", tmp_path)
    report = json.loads(inspected.stdout)
    assert [number_on(Image.open(saved)) for saved in report["frames"]] == report["pages"] == [2, 3]

    load = ["--num-prompts=1", "--num-warmups=0", "--output-len=1", f"--base-url={server.url}"]
    assert run("bench", *flags, *load).returncode == 0
    assert "the document has 3" in (failed := run("bench", file, "--pages=4", *load)).stdout
    assert failed.returncode == 1


def test_a_job_takes_a_folders_pdfs_and_remembers_its_pages(client, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "photo.png").write_bytes(encoded(scene(), "PNG"))
    (folder / "report.PDF").write_bytes(PDF)
    output, options = tmp_path / "out.jsonl", {"prompt": "?", "progress": False, **BRIEF}
    tandem.run_batch(client, folder, output, pages="2-", **options)
    lines = {line["path"]: line for line in map(json.loads, output.read_text().splitlines())}
    assert lines["report.PDF"]["pages"] == [2, 3]
    assert "pages is not used" in lines["photo.png"]["warnings"][0]
    with pytest.raises(tandem.BatchError, match='--pages was "2-" and is now not set'):
        tandem.run_batch(client, folder, output, **options)
