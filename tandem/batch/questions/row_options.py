"""`--options-from-columns`: a column such as `num_frames` sets that option for its row."""

from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from tandem.batch import exact_json
from tandem.batch.inputs.columns import is_blank, normalize
from tandem.client.inputs import Options
from tandem_core.errors import InvalidRequest

# A row's times are always read. The others must be the same in the whole job.
_NOT_FROM_ROWS = ("start_s", "end_s", "model", "n", "logprobs", "top_logprobs", "cache_salt")
_TYPES = {
    name: hint
    for name, hint in (get_type_hints(Options) | {"system": str}).items()
    if name not in _NOT_FROM_ROWS
}
# The options in each set exclude each other, so a row that gives one replaces all of the job's.
_ALTERNATIVES = ({"num_frames", "fps"}, {"response_format", "choices", "regex"})


@lru_cache(1024)
def option_columns(names: tuple[str, ...]) -> dict[str, str]:
    """Returns the option that each such column is named after."""
    return {name: normalize(name) for name in names if normalize(name) in _TYPES}


def options_of(columns: Mapping[str, Any]) -> dict[str, Any]:
    """An empty cell sets nothing."""
    return {
        option: _parse(option, value)
        for name, option in option_columns(tuple(columns)).items()
        if (value := columns[name]) is not None and not (isinstance(value, str) and is_blank(value))
    }


def override(options: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    replaced = {name for names in _ALTERNATIVES if names & own.keys() for name in names}
    return {name: value for name, value in options.items() if name not in replaced} | dict(own)


def _parse(option: str, cell: Any) -> Any:
    value = exact_json.plain(cell)
    try:
        # A CSV cell holds a list or an object as JSON text.
        is_json = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
        if is_json and option not in ("system", "regex"):
            return _adapter(option).validate_json(value)
        return _adapter(option).validate_python(cell if option in ("system", "regex") else value)
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise InvalidRequest(f"The column {option} has {value!r}: {cause}.", param=option) from None


@cache
def _adapter(option: str) -> TypeAdapter[Any]:
    return TypeAdapter(_TYPES[option])
