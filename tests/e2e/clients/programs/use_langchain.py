from common import MESSAGES, MODEL, Circle, check_red
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI

model = ChatOpenAI(model=MODEL)
check_red("".join(chunk.text for chunk in model.stream(MESSAGES)))
check_red(model.with_structured_output(Circle).invoke(MESSAGES).color)

model = model.bind_tools([Circle])
message = model.invoke(MESSAGES)
check_red(message.tool_calls[0]["args"]["color"])
results = [ToolMessage("It is red.", tool_call_id=call["id"]) for call in message.tool_calls]
check_red(model.invoke([*MESSAGES, message, *results]).text)
