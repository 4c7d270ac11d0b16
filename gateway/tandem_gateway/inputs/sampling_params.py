"""Checks a request's sampling parameters, and fills in the defaults of generation_config.json."""

import secrets

from tandem_core import contract
from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Checkpoint, Json
from tandem_core.model.template import end_token_ids
from tandem_core.model.tokenizer import Tokenizer
from tandem_core.v1.gateway_pb2 import Completion
from tandem_core.v1.sampling_pb2 import Sampling

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1000


class SamplingDefaults:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        config = checkpoint.json("generation_config.json")
        self._end_tokens = end_token_ids(checkpoint, tokenizer)
        # The model's vocabulary can be larger than the tokenizer's.
        self.vocab_size: int = checkpoint.text_config.get("vocab_size") or tokenizer.size
        self._defaults = Sampling(
            temperature=0, repetition_penalty=config.get("repetition_penalty")
        )
        if config.get("do_sample"):
            filters: Json = {name: config.get(name) for name in ("top_p", "top_k", "min_p")}
            self._defaults.MergeFrom(Sampling(temperature=config.get("temperature", 1), **filters))

    def apply_to(self, completion: Completion) -> Sampling:
        """Fills in everything except max_tokens, which depends on the length of the prompt."""
        stops = completion.stop
        if len(stops) > MAX_STOPS or not all(0 < len(s) <= MAX_STOP_CHARACTERS for s in stops):
            raise InvalidRequest(
                f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters.",
                param="stop",
            )
        sampling = Sampling(seed=secrets.randbits(63))
        sampling.MergeFrom(self._defaults)
        sampling.MergeFrom(completion.sampling)
        if completion.HasField("resume"):
            sampling.seed = completion.resume.seed
        if sampling.max_tokens == -1:  # Other servers' way to say that there is no limit.
            sampling.ClearField("max_tokens")
        if sampling.HasField("top_p") and sampling.top_p == 0:  # Only the likeliest token is left.
            sampling.top_p, sampling.temperature = 1, min(sampling.temperature, 0)
        if not sampling.ignore_eos:
            sampling.stop_token_ids.extend(self._end_tokens)
        contract.check_sampling(sampling, self.vocab_size)
        return sampling
