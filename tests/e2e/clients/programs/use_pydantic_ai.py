from common import MODEL, PICTURE, QUESTION, Circle, check_red
from pydantic_ai import Agent, BinaryContent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel

PROMPT = [BinaryContent(PICTURE, media_type="image/png"), QUESTION]
saved = []


def save_color(color: str) -> str:
    """Saves the color of the circle."""
    saved.append(color)
    return f"Saved: {color}."


def take_photo() -> BinaryContent:
    """Takes a photo."""
    return PROMPT[0]


for model in (OpenAIChatModel(MODEL), OpenAIResponsesModel(MODEL)):
    first = Agent(model).run_sync(PROMPT)
    check_red(first.output)
    check_red(Agent(model).run_sync("Say it again.", message_history=first.all_messages()).output)
    check_red(Agent(model, output_type=Circle).run_sync(PROMPT).output.color)
    check_red(Agent(model, output_type=Circle).run_stream_sync(PROMPT).get_output().color)
    check_red(Agent(model, tools=[save_color]).run_sync(PROMPT).output)
    check_red(saved.pop())
    check_red(Agent(model, tools=[save_color], output_type=Circle).run_sync(PROMPT).output.color)
    saved.clear()
    result = Agent(model, tools=[take_photo]).run_sync(QUESTION)
    check_red(result.output)
    assert result.usage.requests == 2
