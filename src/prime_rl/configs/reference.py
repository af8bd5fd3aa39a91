"""`--help` and the config reference, both made from the models."""

import inspect
import textwrap
from typing import Literal, get_args, get_origin

import tomli_w
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from prime_rl.configs.tree import plain_type, tables

USAGE = """\
usage: {command} [@ FILE.toml ...] [--dotted.key VALUE ...]

{summary}

Later files win over earlier ones, and flags over files. A shipped config needs only its name: @ reverse_text/tiny.
Booleans and optional tables are --x and --no-x.
"""


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = to_jsonable_python(field.get_default(call_default_factory=True))
    if value is None:
        return "unset"
    return "{}" if value == {} else " ".join(tomli_w.dumps({"v": value}).removeprefix("v = ").split())


def _meaning(field: FieldInfo) -> str:
    kind = plain_type(field.annotation)
    choices = f" One of {', '.join(f'`{choice}`' for choice in get_args(kind))}." if get_origin(kind) is Literal else ""
    return (field.description or "") + choices


def _summary(table: type[BaseModel]) -> str:
    return " ".join((inspect.getdoc(table) or "").split())


def help_text(command: str, summary: str, model: type[BaseModel]) -> str:
    lines = [USAGE.format(command=command, summary=summary)]
    for prefix, table, keys in tables(model):
        if prefix:
            lines += ["", textwrap.fill(f"[{prefix[:-1]}] {_summary(table)}", 120)]
        for name, field in keys.items():
            lines.append(f"  --{prefix}{name}".replace("_", "-") + f" ({_default(field)})")
            lines.append(textwrap.indent(textwrap.fill(_meaning(field), 112), " " * 8))
    return "\n".join(lines)


def markdown(model: type[BaseModel]) -> str:
    """A table that appears under several names is listed once."""
    lines: list[str] = []
    seen: dict[type[BaseModel], str] = {}
    for prefix, table, keys in tables(model):
        title = f"`[[{prefix[:-3]}]]`" if prefix.endswith(".N.") else f"`[{prefix[:-1]}]`" if prefix else "Top level"
        lines += [f"### {title}", "", f"The keys of {seen[table]}." if table in seen else _summary(table), ""]
        if keys and table not in seen:
            lines += ["| Key | Default | Meaning |", "|---|---|---|"]
            lines += [f"| `{name}` | `{_default(field)}` | {_meaning(field)} |" for name, field in keys.items()] + [""]
        seen.setdefault(table, title)
    return "\n".join(lines)
