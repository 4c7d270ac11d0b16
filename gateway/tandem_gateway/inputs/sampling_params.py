"""Checks a request's sampling parameters, and fills in the defaults of generation_config.json."""

import logging
import secrets

from tandem_core import contract
from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Checkpoint, Json
from tandem_core.text.template import end_token_ids
from tandem_core.text.tokenizer import Tokenizer
from tandem_core.v1.gateway_pb2 import Completion
from tandem_core.v1.sampling_pb2 import Sampling

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1000
# transformers applies these settings, and Tandem does not. At these values they have no effect.
_NOT_APPLIED: Json = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(
        """bad_words_ids begin_suppress_tokens epsilon_cutoff eta_cutoff min_length min_new_tokens
        exponential_decay_length_penalty forced_bos_token_id forced_eos_token_id penalty_alpha
        no_repeat_ngram_size sequence_bias stop_strings suppress_tokens top_h""".split()  # noqa: SIM905
    ),
}

log = logging.getLogger(__name__)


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
        _warn_of_differences(config, self._defaults)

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


def _warn_of_differences(config: Json, defaults: Sampling) -> None:
    """Tandem samples as vLLM does. Stored jobs rely on that, so it only logs a difference."""
    ignored = [name for name, off in _NOT_APPLIED.items() if (config.get(name) or off) != off]
    if ignored:
        log.warning(
            "The model's generation_config.json has %s, which Tandem does not apply. A request can "
            "give logit_bias, min_tokens and stop",
            ", ".join(ignored),
        )
    if "top_k" not in config and defaults.temperature > 0.01:  # A lower one is nearly greedy.
        log.warning(
            "The model's generation_config.json has no top_k, so Tandem samples from all tokens. "
            "To sample as transformers does, give top_k 50 in a request"
        )
