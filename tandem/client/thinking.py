"""The message that commands show when a model wrote only reasoning and no answer."""

from tandem.client.results import Answer


def why_only_thinking(answer: Answer) -> str | None:
    """Returns None if there is an answer, or if there was no reasoning."""
    if answer.text.strip() or not answer.usage.reasoning_tokens:
        return None
    if answer.finish_reason == "length":
        cause = f"The model was stopped at {answer.usage.completion_tokens} tokens, all spent on"
        remedy = "Raise --max-tokens (thinking can take thousands)"
    else:
        cause, remedy = "The model ended its turn after", "Reword the prompt"
    return (
        f"{cause} thinking, so there is no answer. {remedy}, or if its template allows, give "
        """--chat-template-kwargs '{"enable_thinking": false}'."""
    )
