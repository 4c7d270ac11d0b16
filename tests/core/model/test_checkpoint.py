"""Batch jobs store a checkpoint's digest, so the files that it covers must not change."""

import hashlib
import json

import pytest

from tandem_core.model.checkpoint import Checkpoint


@pytest.mark.parametrize(
    ("model_type", "hashed"),
    [("smolvlm", []), ("internvl_chat", [b"video"]), ("qwen3_vl", [b"video"])],
)
def test_the_digest_covers_the_video_config_except_for_smolvlm(tmp_path, model_type, hashed):
    config = json.dumps({"model_type": model_type}).encode()
    (tmp_path / "config.json").write_bytes(config)
    (tmp_path / "video_preprocessor_config.json").write_bytes(b"video")
    digests = b"".join(hashlib.sha256(content).digest() for content in [config, *hashed])
    assert Checkpoint(tmp_path).metadata_digest == hashlib.sha256(digests).hexdigest()[:32]
