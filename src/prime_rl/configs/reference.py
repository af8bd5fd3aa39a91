"""`--help` and the config reference, both made from the models."""

import inspect
import textwrap
from collections import defaultdict
from dataclasses import dataclass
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
A key that is marked with types applies only to those, and has its defaults in brackets.
"""


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = to_jsonable_python(field.get_default(call_default_factory=True))
    if value is None:
        return "unset"
    return "{}" if value == {} else " ".join(tomli_w.dumps({"v": value}).removeprefix("v = ").split())


def _meaning(field: FieldInfo) -> str:
    """Its description, and its choices unless that names them all."""
    kind, text = plain_type(field.annotation), field.description or ""
    choices = [f"`{choice}`" for choice in get_args(kind)] if get_origin(kind) is Literal else []
    return text if all(choice in text for choice in choices) else f"{text} One of {', '.join(choices)}."


def _summary(table: type[BaseModel], paragraphs: int | None = None) -> str:
    return " ".join(" ".join((inspect.getdoc(table) or "").split("\n\n")[:paragraphs]).split())


def help_text(command: str, summary: str, model: type[BaseModel]) -> str:
    lines = [USAGE.format(command=command, summary=summary)]
    for prefix, table, keys in tables(model):
        if prefix:
            lines += ["", textwrap.fill(f"[{prefix[:-1]}] {_summary(table)}", 120)]
        for name, field in keys.items():
            lines.append(f"  --{prefix}{name}".replace("_", "-") + f" ({_default(field)})")
            lines.append(textwrap.indent(textwrap.fill(_meaning(field), 112), " " * 8))
    return "\n".join(lines)


def _title(prefix: str) -> str:
    return f"`[[{prefix[:-3]}]]`" if prefix.endswith(".N.") else f"`[{prefix[:-1]}]`" if prefix else "Top level"


def _declarer(table: type[BaseModel], name: str) -> type:
    return next(base for base in table.__mro__ if name in inspect.get_annotations(base))


@dataclass
class _Section:
    notes: list[str]
    rows: list[str]
    shared: defaultdict[str, list[str]]  # its keys that are listed elsewhere, by the prefix of that section

    def lines(self) -> list[str]:
        lines = list(self.notes)
        for prefix, names in self.shared.items():
            listed = " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
            lines.append(f"It has {listed} as in {_title(prefix)}.")
        return [*lines, "", "| Key | Default | Meaning |", "|---|---|---|", *self.rows, ""]


def markdown(model: type[BaseModel]) -> str:
    """Each table and each inherited key is listed once, and a table of one key is a row of the table above it.

    A table is introduced by the first paragraph of its docstring, where `--help` has them all.
    """
    sections: dict[str, _Section] = {}
    homes: dict[object, str] = {}  # the prefix of the section that lists a table or a key
    repeats: tuple[str, ...] = ()
    # The warm start borrows from the other tables, and readers look for those keys there.
    for prefix, table, keys in sorted(tables(model), key=lambda each: each[0].startswith("warm_start.")):
        if not keys or prefix.startswith(repeats):
            continue
        above = max(filter(prefix.startswith, sections), key=len, default="")
        if table in homes:
            name = prefix.removeprefix(above).removesuffix("N.")[:-1]
            sections[above].notes.append(f"Its `{name}` has the keys of {_title(homes[table])}.")
            repeats += (prefix,)
            continue
        homes[table] = prefix
        is_row = len(keys) == 1 and table.model_config.get("extra") != "allow"
        home = above if is_row else prefix
        section = sections.setdefault(home, _Section([_summary(table, paragraphs=1)], [], defaultdict(list)))
        for name, field in keys.items():
            shown = f"`{prefix.removeprefix(home)}{name}`"
            if (first := homes.setdefault((_declarer(table, name), name), home)) == home:
                section.rows.append(f"| {shown} | `{_default(field)}` | {_meaning(field)} |")
            else:
                section.shared[first].append(shown)
    return "\n".join(line for prefix, each in sections.items() for line in (f"### {_title(prefix)}", "", *each.lines()))
