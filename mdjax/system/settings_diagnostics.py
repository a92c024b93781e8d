"""Describes what is wrong with settings: why they are invalid, or how they differ from stored ones."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError


def describe_validation_error(error: ValidationError) -> str:
    """Returns the first error as "key: reason". Later errors are mostly its consequences."""
    first_error = error.errors()[0]
    is_unknown_key = first_error["type"] == "extra_forbidden"
    reason = "unknown key" if is_unknown_key else first_error["msg"].removeprefix("Value error, ")
    key = ".".join(map(str, first_error["loc"]))
    return f"{key}: {reason}" if key else reason


def diff_settings(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns (stored value, current value) by sorted key path, for each leaf that differs between two nested dicts.

    Values are compared as JSON, so a tuple equals a list. A missing key counts as None.

    >>> diff_settings({"fit": {"epochs": 2, "size": [8, 8]}}, {"fit": {"epochs": 3, "size": (8, 8)}, "seed": 1})
    {'fit/epochs': (2, 3), 'seed': (None, 1)}
    """
    stored, current = (dict(_iterate_leaves(json.loads(json.dumps(dict(tree))))) for tree in (stored, current))
    pairs = {key: (stored.get(key), current.get(key)) for key in sorted({*stored, *current})}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _iterate_leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _iterate_leaves(value, f"{prefix}{key}/") if isinstance(value, dict) else [(prefix + key, value)]
