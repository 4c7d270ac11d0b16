"""Finds the rows that have a line already, but whose other columns were edited since then.

Such a row has the request of an old line, but not its key. Several rows can have one request. A
wrong match would leave a row without a line, so a row that is in doubt is captioned again.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from tandem.batch.inputs.columns import normalize

Ids = dict[str, str]  # The columns that identify a row, such as `id` or `clip_id`.

_ID_COLUMN = re.compile(r"(.*_)?(id|uid|uuid|key)")


def ids_of(columns: Mapping[str, Any]) -> Ids:
    return {plain: str(columns[name]) for name, plain in _id_columns(tuple(columns))}


@lru_cache(1024)
def _id_columns(names: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(name, normalize(name)) for name in names if _ID_COLUMN.fullmatch(normalize(name))]


def match(new: Sequence[str], old: Sequence[str], ids: Mapping[str, Ids]) -> dict[str, str]:
    """Returns the old key for each new key that has one. All keys have the same request."""
    names = sorted(set.intersection(*(set(ids.get(key, ())) for key in (*new, *old))))
    new_by_ids, old_by_ids = (_group(keys, names, ids) for keys in (new, old))
    matches: dict[str, str] = {}
    for values, keys in new_by_ids.items():
        matches |= _pairs(keys, old_by_ids[values])
    # The ids themselves may have been edited.
    taken = set(matches.values())
    rest = [key for key in new if key not in matches]
    return matches | _pairs(rest, [key for key in old if key not in taken])


def _group(
    keys: Sequence[str], names: Sequence[str], ids: Mapping[str, Ids]
) -> defaultdict[tuple[str, ...], list[str]]:
    groups = defaultdict(list)
    for key in keys:
        groups[tuple(ids[key][name] for name in names)].append(key)
    return groups


def _pairs(new: Sequence[str], old: Sequence[str]) -> dict[str, str]:
    # A key ends with the number of the copy, among identical rows.
    are_identical = len({key.rpartition("-")[0] for key in new}) == 1
    if len(new) > len(old) and not are_identical:
        return {}
    return dict(zip(new, old, strict=False))
