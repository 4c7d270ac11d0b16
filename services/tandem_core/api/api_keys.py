"""Parses the comma-separated value of --api-key. Error messages must never quote a key."""

import re

from tandem_core.errors import StartupError

VARIABLE = "TANDEM_API_KEY"


def keys_in(listed: str) -> list[str]:
    keys = [key.strip() for key in listed.split(",")]
    for number, key in enumerate(keys, 1):
        which = f"API key {number} of {len(keys)}" if len(keys) > 1 else "The API key"
        if not key:
            raise StartupError(f"{which} is empty. Fill it in, or remove it from --api-key.")
        if not re.fullmatch("[!-~]+", key):
            raise StartupError(
                f"{which} cannot go in a header. Use ASCII with no spaces, and commas between keys."
            )
    return keys
