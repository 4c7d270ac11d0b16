"""How API keys are written in a flag. No message here may quote one."""

import re

from tandem_core.errors import StartupError

VARIABLE = "TANDEM_API_KEY"


def keys_in(listed: str) -> list[str]:
    keys = [key.strip() for key in listed.split(",")]
    for place, key in enumerate(keys, 1):
        which = f"API key {place} of {len(keys)}" if len(keys) > 1 else "The API key"
        if not key:
            raise StartupError(f"{which} is empty. Fill it in, or remove it from --api-key.")
        if not re.fullmatch("[!-~]+", key):
            raise StartupError(
                f"{which} cannot go in a header. Use ASCII with no spaces, and commas between keys."
            )
    return keys
