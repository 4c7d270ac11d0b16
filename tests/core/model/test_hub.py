"""Only the files that are needed are downloaded, and all are from one commit."""

import hashlib
import json
from urllib.parse import urlsplit

import huggingface_hub
import pytest

from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint
from tests.support.servers.loopback import HttpServer, QuietHandler

OLD, NEW, TUNED, EXPORTED, BOTH, FOUR_BITS = (letter * 40 for letter in "abcdef")
CONFIGS = ("config", "tokenizer", "tokenizer_config", "generation_config", "processor_config")
MODEL = {f"{name}.json": "{}" for name in CONFIGS} | {"model.safetensors": "old"}
EXTRA = ("pytorch_model.bin", "checkpoint-500/config.json", "checkpoint-500/model.safetensors")
ADAPTER = {
    "adapter_config.json": json.dumps({"base_model_name_or_path": "org/model", "revision": "v1"}),
    "adapter_model.safetensors": "adapter",
}
COMMITS = {
    OLD: MODEL | dict.fromkeys((*EXTRA, "consolidated.safetensors"), "unused"),
    NEW: MODEL | {"model.safetensors": "new"},
    TUNED: ADAPTER | {"checkpoint-500/adapter_model.safetensors": "unused"},
    EXPORTED: ADAPTER | {"config.json": '{"other": 1}', "non_lora_state_dict.bin": "tower"},
    BOTH: MODEL | ADAPTER,
    FOUR_BITS: MODEL | {"config.json": '{"quantization_config": {"quant_method": "bitsandbytes"}}'},
}


class Hub(QuietHandler):
    def do_GET(self):
        path, refs = urlsplit(self.path).path, self.server.refs
        self.server.paths.append(path)
        _, name, kind, revision, *file = [*path.removeprefix("/api/models").split("/")[1:], "", ""]
        commit = revision if revision in COMMITS else refs.get((name, revision or "main"))
        files = COMMITS.get(commit, {})
        body = files.get("/".join(filter(None, file)), "")
        if kind == "tree":
            listed = [{"path": n, "size": len(t), "oid": etag(t)} for n, t in files.items()]
            body = json.dumps([each | {"type": "file"} for each in listed])
        elif kind != "resolve":
            siblings = [{"rfilename": each} for each in files]
            body = json.dumps({"id": f"org/{name}", "sha": commit, "siblings": siblings})
        self.send_response(200 if commit else 404)
        headers = {"Content-Length": len(body), "ETag": etag(body), "X-Repo-Commit": commit}
        for header, value in headers.items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET


def etag(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HttpServer(Hub) as server:
        server.paths = []
        server.refs = {("model", "main"): OLD, ("model", "v1"): OLD, ("tuned", "main"): TUNED}
        own = {"endpoint": server.url, "cache_dir": tmp_path}
        download = huggingface_hub.snapshot_download
        monkeypatch.setattr(
            huggingface_hub,
            "snapshot_download",
            lambda *a, **k: download(*a, token=False, **own, **k),
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*")}


def test_only_what_is_needed_is_downloaded_and_the_next_start_needs_no_hub(hub):
    folder = Checkpoint.find("org/model").folder
    assert files_in(folder) == MODEL.keys()
    hub.paths.clear()
    assert Checkpoint.find("org/model").folder == folder and not hub.paths


def test_the_weights_are_from_the_commit_whose_configs_the_gateway_has(hub):
    folder = Checkpoint.find("org/model", weights=False).folder
    assert "model.safetensors" not in files_in(folder)
    hub.refs["model", "main"] = NEW
    assert Checkpoint.find("org/model").weight_files()[0].read_text() == "old"


def test_a_revision_is_a_tag_or_a_commit_and_a_folder_has_none(hub):
    hub.refs["model", "main"] = NEW
    found = [Checkpoint.find("org/model", revision=each) for each in ("v1", None, OLD)]
    assert [each.folder.name for each in found] == [OLD, NEW, OLD]
    assert Checkpoint.from_settings(found[0].as_settings()).folder == found[0].folder
    with pytest.raises(StartupError, match="hub failed"):
        Checkpoint.find("org/model", revision="v9")
    with pytest.raises(StartupError, match="has no revision v1"):
        Checkpoint.find(str(found[0].folder), revision="v1")


def test_an_adapter_alone_brings_the_revision_of_its_base(hub):
    hub.refs["model", "main"] = NEW
    checkpoint = Checkpoint.find("org/tuned")
    assert (checkpoint.folder.name, files_in(checkpoint.adapter)) == (OLD, ADAPTER.keys())
    hub.paths.clear()
    flagged = Checkpoint.find("org/model", revision="v1", adapter="org/tuned")
    assert flagged.as_settings() == checkpoint.as_settings() and not hub.paths


@pytest.mark.parametrize(("commit", "base"), [(EXPORTED, OLD), (BOTH, BOTH)])
def test_all_tiers_agree_on_an_adapter_with_a_config_and_start_offline(
    hub, monkeypatch, commit, base
):
    hub.refs["tuned", "main"] = commit
    for is_offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
        gateway, decoder = (Checkpoint.find("org/tuned", weights=each) for each in (False, True))
        assert gateway.folder.name == decoder.folder.name == base
        assert files_in(decoder.adapter) == COMMITS[commit].keys()


def test_a_download_that_broke_off_before_the_adapters_tower_is_completed(hub):
    hub.refs["tuned", "main"] = EXPORTED
    tower = Checkpoint.find("org/model", adapter="org/tuned").adapter / "non_lora_state_dict.bin"
    tower.unlink()
    Checkpoint.find("org/model", adapter="org/tuned")
    assert tower.read_text() == "tower"


def test_the_weights_of_a_base_that_cannot_be_served_are_not_downloaded(hub):
    hub.refs["model", "v1"] = FOUR_BITS
    with pytest.raises(StartupError, match=r"base org/model.*bitsandbytes.*unquantised base"):
        Checkpoint.find("org/tuned")
    assert not any(path.endswith("/model.safetensors") for path in hub.paths)
