import openai
from common import FUNCTION, MESSAGES, MODEL, PICTURE_URL, QUESTION, TOOLS, Circle, check_red

client = openai.OpenAI()
chat, asked = client.chat.completions, {"model": MODEL, "messages": MESSAGES}

answer = chat.create(**asked).choices[0].message.content
check_red(answer)
chunks = chat.create(**asked, stream=True)
assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
check_red(chat.parse(**asked, response_format=Circle).choices[0].message.parsed.color)

message = chat.create(**asked, tools=TOOLS).choices[0].message
check_red(message.tool_calls[0].function.arguments)

tools = [openai.pydantic_function_tool(Circle)]
with chat.stream(**asked, tools=tools, tool_choice="required") as stream:
    message = stream.get_final_completion().choices[0].message
check_red(message.tool_calls[0].function.parsed_arguments.color)
results = [
    {"role": "tool", "tool_call_id": call.id, "content": "It is red."}
    for call in message.tool_calls
]
history = [*MESSAGES, message, *results]
check_red(chat.create(model=MODEL, messages=history, tools=tools).choices[0].message.content)

parts = [
    {"type": "input_image", "image_url": PICTURE_URL},
    {"type": "input_text", "text": QUESTION},
]
asked = {"model": MODEL, "input": [{"role": "user", "content": parts}]}
assert client.responses.create(**asked).output_text == answer
with client.responses.stream(**asked) as stream:
    assert stream.get_final_response().output_text == answer
check_red(client.responses.parse(**asked, text_format=Circle).output_parsed.color)

tools = [{"type": "function", **FUNCTION}]
calls = client.responses.create(**asked, tools=tools).output
check_red(Circle.model_validate_json(calls[0].arguments).color)
results = [
    {"type": "function_call_output", "call_id": call.call_id, "output": "It is red."}
    for call in calls
]
history = [*asked["input"], *calls, *results]
check_red(client.responses.create(model=MODEL, input=history, tools=tools).output_text)
