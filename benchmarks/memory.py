"""Measures each process's peak resident memory, after a photo and with a full KV cache (Linux)."""

import argparse

from benchmarks.common.chats import about_photo, ask, story_request, user
from benchmarks.common.served import serving
from tandem_core.model.checkpoint import DEFAULT_MODEL, Checkpoint

KV_CACHE_GB = 0.5
SHARED_TOKENS = 32  # An upper bound on the prefix that prompts share, which is cached only once.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    checkpoint = Checkpoint.find(parser.parse_args().model)
    text = checkpoint.text_config
    token_bytes = 4 * text["num_hidden_layers"] * text["num_key_value_heads"] * text["head_dim"]
    with serving(checkpoint.folder, f"--kv-cache-gb={KV_CACHE_GB}") as served:
        ask(served.url, about_photo(), 24)
        unfilled = KV_CACHE_GB * 1e9 / token_bytes
        while unfilled > 0:
            prompt = " ".join(story_request() for _ in range(30))
            unfilled -= ask(served.url, [user(prompt)], 1).prompt_tokens - SHARED_TOKENS
        peaks = served.peak_gigabytes()
    listed = ", ".join(f"{name} {peak:.2f}" for name, peak in peaks.items())
    print(f"Peak resident GB, KV cache full: {listed}; {sum(peaks.values()):.2f} in all")


if __name__ == "__main__":
    main()
