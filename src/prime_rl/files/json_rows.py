"""Rows from JSON Lines, from an array, or from objects that were written one after another."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from prime_rl.errors import UserError
from prime_rl.files.row import Row, has_any

_VALUE_START = re.compile(r"[^\s,]")


def json_rows(text: str, path: Path, columns: Sequence[str]) -> list[Row]:
    """Make a row of each object, and of each string a row with only the first of `columns`."""
    values = list(_json_values(text, path))
    if len(values) == 1 and (items := _wrapped_rows(values[0][1], columns)):
        values = [(f"{path}, item {number}", item) for number, item in enumerate(items, 1)]
    rows = []
    for place, value in values:
        if not isinstance(value, dict | str):
            raise UserError(f"{place}: expected an object with the key {columns[0]!r}, and found {value!r:.60}.")
        rows.append(Row(place, value if isinstance(value, dict) else {columns[0]: value}))
    return rows


def _json_values(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each value with the line that it starts on. If the file is one array, those are its items."""
    decoder, line, start, end = json.JSONDecoder(object_pairs_hook=_refuse_repeated_keys), 1, 0, 0
    if re.match(r"\s*\[", text) and text.rstrip().endswith("]") and not re.search(r"\]\s*\n\s*\[", text):
        text, end = text.rstrip()[:-1], text.index("[") + 1
    while value_start := _VALUE_START.search(text, end):
        line, start = line + text.count("\n", start, value_start.start()), value_start.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path}, line {line}: not valid JSON at {text[start : start + 40]!r} ({error})."
            ) from error
        yield f"{path}, line {line}", value


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs) and any(value != found[key] for key, value in pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return found


def _wrapped_rows(value: Any, columns: Sequence[str]) -> list[Any] | None:
    """Find the rows of a file such as {"version": 1, "data": [...]}, if only one key can be meant."""
    if not isinstance(value, dict):
        return None
    lists = {
        key: items
        for key, items in value.items()
        if isinstance(items, list) and items and isinstance(items[0], dict) and has_any(items[0], columns)
    }
    is_a_row = has_any(value.keys() - lists.keys(), columns)
    return next(iter(lists.values())) if len(lists) == 1 and not is_a_row else None
