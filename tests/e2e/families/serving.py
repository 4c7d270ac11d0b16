"""Serves a family's tiny checkpoint with all three tiers in float32, and loads its reference."""

from contextlib import contextmanager
from dataclasses import dataclass

from tandem_core.model.checkpoint import Checkpoint
from tandem_decoder.scheduling.prompt import Prompt
from tests.e2e.families.original_prompts import OriginalReference
from tests.e2e.serving.checks import check_parity
from tests.support.models import tiny
from tests.support.models.reference import Reference
from tests.support.tiers.cluster import Server, Tiers, eventually
from tests.support.tiers.inner_calls import generate_request

CONTEXT = 512
CHUNK = 23


@dataclass
class Family:
    name: str
    server: Server
    reference: Reference

    def check(self, *messages, **fields):
        """Prompt ids, positions, greedy tokens and top logprobs all equal transformers'."""
        reply = check_parity(self.server, self.reference, *messages, max_tokens=12, **fields)
        inputs = self.reference.inputs_for(messages, reply)
        assert list(map(tuple, self.prompt(*messages).positions)) == self.reference.positions(
            inputs
        )
        return reply

    def prompt(self, *messages):
        with generate_request(self.server, *messages) as request:
            return Prompt.of(request.prompt)


@contextmanager
def served(name, folder, write=tiny.write, context=CONTEXT, **overrides):
    """The KV cache holds little more than one context. A step runs at most CHUNK tokens."""
    model = write(name, folder / "model", **overrides)
    text = Checkpoint(model).text_config
    head_dim = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    attention_layers = text["num_hidden_layers"] // text.get("full_attention_interval", 1)
    token_bytes = 2 * attention_layers * text["num_key_value_heads"] * head_dim * 4
    with Tiers(folder) as tiers:
        server = tiers.server(
            model,
            tiers.start("encoder", model, dtype="float32", media_workers=1),
            dtype="float32",
            max_model_len=context,
            kv_cache_gb=(context + 24) * token_bytes / 1e9,
            max_num_batched_tokens=CHUNK,
        )
        is_original = Checkpoint(model).config["model_type"] == "internvl_chat"
        yield Family(name, server, (OriginalReference if is_original else Reference)(model))
        eventually(server.holds_nothing)
