"""Says where a config went wrong, and what was probably meant."""

import difflib
from collections.abc import Sequence
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from prime_rl.configs.layers import Layer, located
from prime_rl.configs.secrets import quoted, scrub
from prime_rl.configs.translation import their_keys_in
from prime_rl.configs.tree import Key, is_table, tables, type_at
from prime_rl.errors import UserError

Table = TypeVar("Table", bound=BaseModel)


def validated(kind: type[Table], keys: object, name: str = "") -> Table:
    """A table from a script's keywords, or from the value of its keyword `name`. A mistake raises UserError."""
    try:
        return kind.model_validate(keys)
    except ValidationError as error:
        raise UserError(f"{f'In `{name}`: ' if name else ''}{explain(error, kind, [])}") from None


def explain(error: ValidationError, model: type[BaseModel], layers: Sequence[Layer]) -> str:
    return "\n".join(_explain_one(details, model, layers) for details in error.errors())


def _explain_one(details: ErrorDetails, model: type[BaseModel], layers: Sequence[Layer]) -> str:
    key = [name for name in details["loc"] if name != "[key]"]
    if details["type"] == "extra_forbidden":
        problem = _unknown_key(model, key)
    elif details["type"] == "value_error":
        problem = scrub(details["msg"].removeprefix("Value error, "))
    elif details["type"] == "missing":
        problem = "this key is required"
    elif details["type"] == "model_type":
        problem = f"this must be a table, and is {quoted(details['input'], key)}"
    else:
        problem = f"{details['msg'].replace('Input should', 'this should', 1)}, and is {quoted(details['input'], key)}"
    return located(layers, key, problem, key[:-1] if details["type"] == "missing" else key)


def _unknown_key(model: type[BaseModel], key: Key) -> str:
    name, parent = str(key[-1]), type_at(model, key[:-1])
    siblings = list(parent.model_fields) if is_table(parent) else []
    theirs = [other for other in their_keys_in(model, key[:-1]) if other != name]
    everywhere = [prefix + field for prefix, table, _ in tables(model) for field in table.model_fields]
    same_name = [other for other in everywhere if other.rpartition(".")[2] == name]
    nearest = (
        difflib.get_close_matches(name.lower(), siblings + theirs, n=1, cutoff=0.8)
        or sorted(same_name, key=lambda other: -len(set(other.split(".")) & set(key)))
        or difflib.get_close_matches(name.lower(), siblings, n=1, cutoff=0)
    )
    return f"unknown key. The nearest valid one is `{nearest[0]}`" if nearest else "unknown key"
