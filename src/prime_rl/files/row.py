"""A row of a user's file, whatever the file's format."""

import ast
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from prime_rl.errors import UserError
from prime_rl.files.text import require_whole_characters


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Normalise a column's name: `Final answer`, `final-answer` and ` final_answer ` give the same."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def has_any(names: Iterable[str], columns: Iterable[str]) -> bool:
    return not set(map(plain_name, columns)).isdisjoint(map(plain_name, names))


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers."""
    return ((number, line.rstrip("\n")) for number, line in enumerate(io.StringIO(text), 1) if line.strip())


@dataclass(frozen=True)
class Row:
    """`cells` has every column, under the file's own names. Looking one up ignores case, padding and separators."""

    place: str  # such as "sums.csv, line 3"
    cells: dict[str, Any]
    padded: bool = False  # it is from Arrow, which gives an object the keys of other rows too, as nulls

    def __contains__(self, column: str) -> bool:
        return self.name_of(column) is not None

    def __getitem__(self, column: str) -> Any:
        if (name := self.name_of(column)) is None:
            raise self.lacks(column)
        return self.cells[name]

    def get(self, column: str) -> Any:
        return None if (name := self.name_of(column)) is None else self.cells[name]

    def text(self, column: str) -> str:
        """Return a cell's text, and refuse one that is blank or not text."""
        value = self[column]
        if not isinstance(value, str) or not value.strip():
            raise UserError(f"{self.place}: {column!r} must be text that is not blank, and is {value!r:.60}.")
        require_whole_characters(value, self.place)
        return value

    def parsed(self, column: str) -> Any:
        """Parse a cell as JSON, or as a Python literal, which is how pandas saves a list, a dict or a truth value."""
        text = self[column].strip()
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            if text.startswith(("[", "{")) or text in ("True", "False"):
                with suppress(ValueError, TypeError, SyntaxError, RecursionError):
                    return ast.literal_eval(text)
            raise UserError(f"{self.place}: {column!r} is read as JSON, and {text!r:.60} isn't ({error}).") from error

    def lacks(self, *columns: str) -> UserError:
        found = ", ".join(self.cells) or "none"
        return UserError(f"{self.place}: there is no column {' or '.join(map(repr, columns))}; it has {found:.200}.")

    def name_of(self, column: str) -> str | None:
        if column in self.cells:
            return column
        names = [name for name in self.cells if plain_name(name) == plain_name(column)]
        if len(names) > 1:
            raise UserError(f"{self.place}: both {names[0]!r} and {names[1]!r} could be {column!r}. Rename one.")
        return names[0] if names else None
