"""A request whose activations overflow harms no other."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.text.tokenizer import Tokenizer
from tests.support.messages import user
from tests.support.tiers.cluster import Tiers


def test_a_prefix_that_was_computed_beside_nan_is_not_reused(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    tokenizer = Tokenizer(Checkpoint(model))
    tensors = {name: t.clone() for name, t in load_file(model / "model.safetensors").items()}
    tensors["model.text_model.embed_tokens.weight"][tokenizer.encode("#")] = torch.nan
    save_file(tensors, model / "model.safetensors")
    shared = "0123456789" * 3

    with Tiers(tmp_path) as tiers:
        server = tiers.server(model, tiers.start("encoder", model))
        # Attention gives later tokens a weight of 0, and 0 times NaN reaches the earlier ones.
        assert "NaN" in server.refusal(user(f"{shared}#"), status=500)["message"]
        assert server.ask(user(shared), max_tokens=2).cached_tokens == 0
        assert server.ask(user(shared), max_tokens=2).cached_tokens >= 32
