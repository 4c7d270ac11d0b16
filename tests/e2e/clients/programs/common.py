"""What the programs share. Their clients find the server by OPENAI_BASE_URL."""

import base64
import os
from pathlib import Path

from pydantic import BaseModel

MODEL = os.environ["MODEL"]
PICTURE = Path(os.environ["PICTURE"]).read_bytes()  # A red circle.
PICTURE_URL = f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}"
QUESTION = "What color is the circle?"
MESSAGES = [
    {
        "role": "user",
        "content": [
            {"type": "image_url", "image_url": {"url": PICTURE_URL}},
            {"type": "text", "text": QUESTION},
        ],
    }
]


class Circle(BaseModel):
    """Reports the color of the circle."""

    color: str


FUNCTION = {
    "name": "Circle",
    "description": Circle.__doc__,
    "parameters": Circle.model_json_schema(),
}
TOOLS = [{"type": "function", "function": FUNCTION}]


def check_red(text):
    print(repr(text))
    assert "red" in text.lower()
