import instructor
import openai
from common import MESSAGES, MODEL, PICTURE_URL, QUESTION, Circle, check_red

client = instructor.from_openai(openai.OpenAI())
check_red(client.create(model=MODEL, messages=MESSAGES, response_model=Circle).color)
*_, last = client.create_partial(model=MODEL, messages=MESSAGES, response_model=Circle)
check_red(last.color)

client = instructor.from_provider(f"openai/{MODEL}")
content = [instructor.Image.from_base64(PICTURE_URL), QUESTION]
messages = [{"role": "user", "content": content}]
check_red(client.create(messages=messages, response_model=Circle).color)
