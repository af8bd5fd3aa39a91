"""From a command line to a validated config, or to an error that names the line of the mistake."""

import difflib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from prime_rl.configs.base import Choice
from prime_rl.configs.commands import CommandConfig
from prime_rl.configs.layers import Layer, command_line_layers, located
from prime_rl.configs.paired import dotted_keys
from prime_rl.configs.secrets import quoted, remember_secrets, scrub
from prime_rl.configs.translation import in_our_keys, their_keys_in, translate
from prime_rl.configs.tree import Key, is_table, merge, tables, type_at
from prime_rl.errors import UserError

logger = logging.getLogger(__name__)

C = TypeVar("C", bound=CommandConfig)
Table = TypeVar("Table", bound=BaseModel)


def load_config(model: type[C], arguments: Sequence[str]) -> C:
    """Merge a command line into one config. Later files win over earlier ones, and flags over files."""
    layers = command_line_layers(model, arguments)
    return validate(model, named_after_file(layers) + layers)


def named_after_file(layers: Sequence[Layer]) -> list[Layer]:
    files = [Path(layer.origin) for layer in layers if layer.text is not None]
    return [Layer("the file's name", {"run": {"name": files[-1].stem.lstrip(".")}})] if files else []


def validate(model: type[C], layers: Sequence[Layer]) -> C:
    """Merge the layers, translate other libraries' keys to ours, and validate the result as a `model`."""
    data: dict[str, Any] = {}
    renamed = [in_our_keys(model, layer) for layer in layers]
    for layer in renamed:
        try:
            data = _with_layer(model, data, layer)
        except IndexError as error:
            raise UserError(f"{layer.origin}: {error}") from error
    remember_secrets(data)
    translation = translate(model, data, layers)
    try:
        config = model.model_validate(translation.data)
    except ValidationError as error:
        raise UserError(explain(error, model, renamed)) from error
    for notice in translation.notices(config):
        logger.warning(notice)
    return config


def _with_layer(model: type[C], below: dict[str, Any], layer: Layer) -> dict[str, Any]:
    own = dict(layer.data)
    if not isinstance(paired := own.get("paired"), dict):
        return merge(_under(model, below, own), own)
    del own["paired"]
    known, paired = below.get("paired") or {}, dict(paired)
    if isinstance(paired.get("grid"), dict):
        paired["grid"] = dotted_keys(paired["grid"])
    for table, entry in {"arms": "arm", "grid": "grid key"}.items():
        if isinstance(paired.get(table), dict):
            names = known.get(table) if isinstance(known, dict) else None
            paired[table] = _checked_drops(layer, paired[table], list(names) if isinstance(names, dict) else [], entry)
    return merge(_under(model, below, own), own) | {"paired": merge(known, paired, keep_edits=True)}


def _under(kind: Any, base: Any, overlay: Any) -> Any:
    """What is left of `base` for `overlay` to be merged into."""
    if isinstance(overlay, dict) and isinstance(base, list):
        return [_under(type_at(kind, [index]), item, overlay.get(str(index))) for index, item in enumerate(base)]
    if not (isinstance(overlay, dict) and isinstance(base, dict) and is_table(kind)):
        return base
    base = kind.under(base, overlay) if issubclass(kind, Choice) else base
    return {name: _under(type_at(kind, [name]), value, overlay.get(name)) for name, value in base.items()}


def _checked_drops(layer: Layer, table: dict[str, Any], known: list[str], entry: str) -> dict[str, Any]:
    """A layer's arms or grid, if what it drops is there. A flag can't tell `-` from `_`, so it matches either."""
    spelling, checked = {name.replace("-", "_"): name for name in known if layer.text is None}, {}
    for written, value in table.items():
        name = written if written in known else spelling.get(written, written)
        if name not in known and (value is None or value is False):
            raise UserError(
                f"{layer.origin}: there is no {entry} {name!r} to drop. The {entry}s: {', '.join(known) or 'none'}."
            )
        checked[name] = value
    return checked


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
