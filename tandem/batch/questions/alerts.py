"""`--alert`: a question whose answer is the probability of yes, from the model's logprobs."""

import math
import re
from collections.abc import Mapping
from typing import Any

from tandem.client.results import Answer, Logprob

THRESHOLD = 0.5
_WORDS = ("yes", "no")
_MIN_TOKENS = 8  # Enough for the word in any vocabulary.
# What the job sets for its captions, and would change or forbid a yes or a no.
_NOT_FOR_ALERTS = (
    *("response_format", "regex", "stop", "stop_token_ids", "min_tokens", "ignore_eos"),
    *("logit_bias", "presence_penalty", "frequency_penalty", "continue_final_message"),
)


def prompt_for_alert(question: str) -> str:
    """Without the instruction, the default model gives about 0.5 where the answer is no."""
    has_instruction = re.search(r"\byes\W+(or\W+)?no\b", question, re.IGNORECASE)
    return question if has_instruction else f"{question.rstrip()} Answer yes or no."


def options_for_alert(options: Mapping[str, Any]) -> dict[str, Any]:
    """The choices end the answer after its word, and still let a thinking model reason first."""
    limit = options.get("max_tokens")
    return {name: value for name, value in options.items() if name not in _NOT_FOR_ALERTS} | {
        "choices": [spelling for word in _WORDS for spelling in (word.capitalize(), word)],
        "max_tokens": limit and max(limit, _MIN_TOKENS),
        "temperature": 0,
        "top_logprobs": 20,
    }


def probability(answer: Answer) -> float | None:
    """P(yes) / (P(yes) + P(no)). None if the model would have said neither."""
    written = answer.choices[0].logprobs[answer.usage.reasoning_tokens :]
    first = next((token for token in written if _word_begun_by(token)), None)
    if first is None or first.token_id not in (token.token_id for token in first.top):
        return None
    shares = dict.fromkeys(_WORDS, 0.0)
    for token in first.top:
        word = _word_begun_by(token)
        # Other tokens such as "N" mostly begin other words.
        if word and (_text_of(token) == word or token.token_id == first.token_id):
            shares[word] += math.exp(token.logprob)
    return round(shares["yes"] / sum(shares.values()), 4)


def is_raised(value: object, threshold: float) -> bool:
    """`value` is a line's `alerts.NAME`, which may be null."""
    return isinstance(value, str | float | int) and float(value) >= threshold


def _text_of(token: Logprob) -> str:
    return token.piece.decode(errors="replace").strip().casefold()


def _word_begun_by(token: Logprob) -> str | None:
    text = _text_of(token)
    return next((word for word in _WORDS if text and word.startswith(text)), None)
