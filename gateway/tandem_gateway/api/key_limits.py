"""Reads the flags that set each API key's limits."""

from collections.abc import Collection

from tandem_core.errors import StartupError, did_you_mean
from tandem_gateway.admission import KeyLimits
from tandem_gateway.auth import Tenant
from tandem_gateway.settings import Settings

_EXAMPLE = '{"LABEL": {"requests": 8, "tokens_per_minute": null}}'


def limits_by_label(settings: Settings, labels: Collection[str]) -> dict[str, KeyLimits]:
    usual = KeyLimits(settings.max_requests_per_key, settings.max_tokens_per_minute)
    limits = dict.fromkeys(labels or [Tenant().label], usual)
    for number, (label, own) in enumerate((settings.key_limits or {}).items(), 1):
        if label not in labels:  # It is not quoted, because it could be a key.
            raise StartupError(
                f"Entry {number} of --key-limits names no label of an API key."
                f"{did_you_mean(label, labels)} The labels are: {', '.join(labels) or 'none'}."
            )
        if not (isinstance(own, dict) and all(_is_limit(*entry) for entry in own.items())):
            raise StartupError(
                f"--key-limits has a wrong entry for {label}. Write {_EXAMPLE}, with whole numbers "
                "above 0, or null for no limit."
            )
        limits[label] = usual._replace(**own)
    return limits


def _is_limit(name: str, value: object) -> bool:
    return name in KeyLimits._fields and (value is None or (type(value) is int and value > 0))
