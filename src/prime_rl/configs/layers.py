"""The files and flags of a command line, each as nested data that remembers where it came from."""

import re
import tomllib
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_origin

from pydantic import BaseModel

from prime_rl.configs.tree import Key, dotted, flatten, is_table, nest, type_at
from prime_rl.errors import UserError
from prime_rl.files.text import read_text

_IN_WHEEL = Path(__file__).with_name("shipped")
SHIPPED_CONFIGS = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[3] / "configs"

MAX_DEPTH = 64  # of tables and lists inside one another, and of files that extend one another
# tomllib's time and memory grow with the square of a dotted key's length, so it must not see a long one.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"[^"\n]*"|'[^'\n]*')[ \t]*\."""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}){{{MAX_DEPTH}}}", re.MULTILINE)


@dataclass(frozen=True)
class Layer:
    origin: str  # a file or a flag
    data: dict[str, Any]
    text: str | None = None  # of a file

    def place_of(self, key: Key) -> str | None:
        """Where this layer sets a key, or anything under it."""
        prefix = f"{dotted(key)}."
        if not any(f"{name}.".startswith(prefix) for name in flatten(self.data)):
            return None
        lines = (self.text or "").split("\n")
        for count in range(1, len(lines) + 1):  # tomllib keeps no positions: find the shortest start that has the key
            if not re.search(r"[=\]}]|'{3}|\"{3}", lines[count - 1]):  # no statement ends here, as in a long list
                continue
            try:
                start = tomllib.loads("\n".join(lines[:count]))
            except tomllib.TOMLDecodeError:
                continue
            if any(f"{name}.".startswith(prefix) for name in flatten(start)):
                return f"{self.origin}, line {count}"
        return self.origin


def located(layers: Sequence[Layer], key: Key, problem: str, set_key: Key | None = None) -> str:
    """A problem with a key, after the place where the key, or else `set_key`, was last set."""
    places = (layer.place_of(key if set_key is None else set_key) for layer in reversed(layers))
    return ": ".join(filter(None, (next(filter(None, places), None), dotted(key), problem)))


def find_config(name: str, directory: Path = Path()) -> Path:
    """A file, or else a shipped config such as `reverse_text/tiny`."""
    for path in (directory / Path(name).expanduser(), SHIPPED_CONFIGS / f"{name.removesuffix('.toml')}.toml"):
        if path.exists():
            return path
    shipped = sorted(str(path.relative_to(SHIPPED_CONFIGS).with_suffix("")) for path in SHIPPED_CONFIGS.rglob("*.toml"))
    raise UserError(f"There is no config file {name}. These come with prime_rl: {', '.join(shipped)}.")


def file_layers(path: Path, extended_by: tuple[Path, ...] = ()) -> list[Layer]:
    """A file, after those that its `extends` key names."""
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself.")
    if len(extended_by) > MAX_DEPTH:
        raise UserError(f"{extended_by[0]} extends a chain of more than {MAX_DEPTH} files, which is the limit.")
    text = read_text(path)
    try:
        data = _read_toml(text, str(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}{_stray_character(text, error)}") from error
    extends = data.pop("extends", [])
    bases = extends if isinstance(extends, list) else [extends]
    if not all(isinstance(base, str) for base in bases):
        raise UserError(f"{path}: `extends` must be the name of a file, or a list of them.")
    chain = (*extended_by, path.resolve())
    below = [layer for base in bases for layer in file_layers(find_config(base, path.parent), chain)]
    return [*below, Layer(str(path), data, text)]


def _read_toml(text: str, origin: str) -> dict[str, Any]:
    """Raises ValueError if it is not TOML."""
    if _LONG_KEY.search(text):
        raise _too_deep(origin)
    try:
        data = tomllib.loads(text)
    except RecursionError:
        raise _too_deep(origin) from None
    if _is_deeper(data, MAX_DEPTH):
        raise _too_deep(origin)
    return data


def _stray_character(text: str, error: ValueError) -> str:
    """Text from a web page or a chat may have a curly quote, a no-break space or a code fence where TOML failed."""
    if not (place := re.search(r"line (\d+), column (\d+)", str(error))):
        return ""
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
    if found == "`":
        return ". Remove the Markdown code fence."
    return "" if found.isascii() else f". The character there is a {unicodedata.name(found, ascii(found))}."


def _is_deeper(data: Any, limit: int) -> bool:
    """The dots in a quoted key count too, since a grid's keys become tables."""
    if limit < 0:
        return True
    if isinstance(data, dict):
        return any(_is_deeper(value, limit - 1 - name.count(".")) for name, value in data.items())
    return isinstance(data, list) and any(_is_deeper(item, limit - 1) for item in data)


def _too_deep(origin: str) -> UserError:
    return UserError(f"{origin:.200}: tables and lists are nested more than {MAX_DEPTH} deep, which is the limit.")


def command_line_layers(model: type[BaseModel], arguments: Sequence[str]) -> list[Layer]:
    """All files in order, then all flags in order. A `type` goes first, so that it can't undo another flag."""
    files, flags = [], []
    for option, value in _options(arguments):
        if option != "@":
            flags.append(_flag_layer(model, option, value))
        elif value is None:
            raise UserError("`@` must be followed by a config file.")
        else:
            files += file_layers(find_config(value))
    return files + sorted(flags, key=lambda flag: not flag.origin.endswith(".type"))


def _options(arguments: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        if word.startswith("@") and word != "@":
            yield "@", word[1:]
        elif word.startswith("--") and "=" in word:
            option, value = word.split("=", 1)
            yield option, value
        elif word == "@" or word.startswith("--"):
            yield word, rest.pop(0) if rest and not rest[0].startswith(("--", "@")) else None
        else:
            raise UserError(f"Unexpected argument {word!r}. Give a file as `@ {word}`, and a setting as `--key value`.")


def _flag_layer(model: type[BaseModel], flag: str, text: str | None) -> Layer:
    key = flag.removeprefix("--no-").removeprefix("--").replace("-", "_").split(".")
    if len(key) > MAX_DEPTH:
        raise _too_deep(flag)
    kind = type_at(model, key)
    value: Any
    if flag.startswith("--no-"):
        if text is not None:
            raise UserError(f"{flag} takes no value, and got {text!r}.")
        value = False if kind in (bool, Any) else None
    elif text is None:
        if kind not in (bool, Any, None) and not is_table(kind):
            raise UserError(f"{flag} needs a value.")
        value = {} if is_table(kind) else True
    elif key[:2] == ["paired", "grid"] and key[2:] and not text.startswith("["):
        value = [_flag_value(flag, type_at(model, key[2:]), item) for item in text.split(",")]
    else:
        value = _flag_value(flag, kind, text)
    if _is_deeper(data := nest(key, value), MAX_DEPTH):
        raise _too_deep(flag)
    return Layer(flag, data)


def _flag_value(flag: str, kind: Any, text: str) -> Any:
    if kind in (str, Path) or get_origin(kind) is Literal:
        return text
    if text == "None":
        return None
    if get_origin(kind) is list and not text.startswith("["):
        return text.split(",")
    try:
        return _read_toml("value = " + re.sub(r"^(-?)\.(?=\d)", r"\g<1>0.", text), flag)["value"]
    except ValueError:
        return text
