import os

import litellm
from common import MESSAGES, MODEL, TOOLS, Circle, check_red

for provider in ("openai", "hosted_vllm"):
    server = {"model": f"{provider}/{MODEL}", "api_base": os.environ["OPENAI_BASE_URL"]}
    asked = {**server, "messages": MESSAGES}
    chunks = litellm.completion(**asked, stream=True)
    check_red("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
    message = litellm.completion(**asked, response_format=Circle).choices[0].message
    check_red(Circle.model_validate_json(message.content).color)

    message = litellm.completion(**asked, tools=TOOLS).choices[0].message
    check_red(Circle.model_validate_json(message.tool_calls[0].function.arguments).color)
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "It is red."}
        for call in message.tool_calls
    ]
    history = [*MESSAGES, message, *results]
    check_red(
        litellm.completion(**server, messages=history, tools=TOOLS).choices[0].message.content
    )
