"""Walking config models and the nested data that fills them."""

from collections.abc import Iterator, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

Key = Sequence[str | int]


def plain_type(annotation: Any) -> Any:
    """An annotation without its `| None` and its constraints."""
    if get_origin(annotation) is Annotated:
        return plain_type(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        kinds = [kind for kind in get_args(annotation) if kind is not NoneType]
        return plain_type(kinds[0]) if len(kinds) == 1 else Any
    return annotation


def is_table(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def type_at(kind: Any, key: Key) -> Any:
    """The type of a key: `Any` inside a free-form table, and None if there is no such key."""
    for name in key:
        if is_table(kind) and name in kind.model_fields:
            kind = plain_type(kind.model_fields[name].annotation)
        elif is_table(kind) and kind.model_config.get("extra") == "allow":
            kind = Any
        elif get_origin(kind) in (list, dict):
            kind = plain_type(get_args(kind)[-1])
        elif kind is not Any:
            return None
    return kind


def tables(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, type[BaseModel], dict[str, FieldInfo]]]:
    """Each table's dotted prefix, its model and its own keys. A list of tables has `N` for its index."""
    keys, children = {}, []
    for name, field in model.model_fields.items():
        kind = plain_type(field.annotation)
        if is_table(kind):
            children.append((kind, f"{prefix}{name}."))
        elif get_origin(kind) is list and is_table(get_args(kind)[0]):
            children.append((get_args(kind)[0], f"{prefix}{name}.N."))
        else:
            keys[name] = field
    yield prefix, model, keys
    for child in children:
        yield from tables(*child)


def merge(base: Any, overlay: Any, *, keep_edits: bool = False) -> Any:
    """Tables merge, and anything else is replaced. A table with numbers for keys edits those items of a list.

    Where there is no list, it starts one, unless `keep_edits` says that the result will be an overlay in its turn.
    """
    if not isinstance(overlay, Mapping):
        return base if overlay is True and isinstance(base, Mapping) else overlay
    is_list = isinstance(base, list) or (base is None and not keep_edits)
    if overlay and is_list and all(name.isdecimal() for name in overlay):
        items = list(base or [])
        for index, value in sorted((int(name), value) for name, value in overlay.items()):
            if index > len(items):
                raise IndexError(f"there is no item {index} in a list of {len(items)}")
            items[index : index + 1] = [merge(items[index] if index < len(items) else None, value)]
        return items
    merged = dict(base) if isinstance(base, Mapping) else {}
    return merged | {name: merge(merged.get(name), value, keep_edits=keep_edits) for name, value in overlay.items()}


def nest(key: Sequence[str], value: Any) -> Any:
    """The tables that hold one value at a key."""
    return {key[0]: nest(key[1:], value)} if key else value


def replace_leaves(data: Any, old: Any, new: Any) -> Any:
    if isinstance(data, Mapping):
        return {name: replace_leaves(value, old, new) for name, value in data.items()}
    if isinstance(data, list):
        return [replace_leaves(item, old, new) for item in data]
    return new if data == old else data


def flatten(data: Any, prefix: str = "") -> dict[str, Any]:
    """Nested data as dotted keys."""
    if isinstance(data, list) and any(isinstance(item, Mapping) for item in data):
        data = dict(enumerate(data))
    if not isinstance(data, Mapping) or not data:
        return {prefix.removesuffix("."): data}
    return {key: leaf for name, value in data.items() for key, leaf in flatten(value, f"{prefix}{name}.").items()}


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def expand(pattern: str) -> list[str]:
    """`a.{b,c}` is `a.b` and `a.c`."""
    start, brace, rest = pattern.partition("{")
    choices, _, end = rest.partition("}")
    return [start + choice + tail for choice in choices.split(",") for tail in expand(end)] if brace else [pattern]


def _children(data: Any) -> dict[str | int, Any]:
    return dict(enumerate(data)) if isinstance(data, list) else dict(data) if isinstance(data, Mapping) else {}


def value_at(data: Any, key: Key) -> Any:
    """None if there is none."""
    return value_at(_children(data).get(key[0]), key[1:]) if key else data


def find(data: Any, pattern: str) -> Iterator[tuple[Key, Any]]:
    """The keys that match a dotted one, in which `N` is any item of a list, and their values."""
    first, _, rest = pattern.partition(".")
    for name, child in _children(data).items():
        if name == first or (first == "N" and str(name).isdecimal()):
            yield from (([name, *key], value) for key, value in (find(child, rest) if rest else [([], child)]))


def leaves(data: Any) -> Iterator[tuple[Key, Any]]:
    """The keys of all that is neither a table nor a list, and their values."""
    for name, child in _children(data).items():
        below = leaves(child) if isinstance(child, Mapping | list) else [([], child)]
        yield from (([name, *key], value) for key, value in below)
