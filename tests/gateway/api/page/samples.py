"""A picture and two helpers that several of the chat page's test files use."""

from tests.gateway.api.page.visitor import leading_number
from tests.support.media.drawing import encoded
from tests.support.messages import scene

PICTURE = encoded(scene(), "PNG")


def file_part(file_id, **options):
    return {"type": "file", "file": {"file_id": file_id, **options}}


def prompt_tokens(turn):
    return leading_number(turn.locator(".usage dd"))
