"""The functions and rows that a script hands to `train`. A config names each as `<script>:name`.

They reach the run's processes by cloudpickle, through a file that exists only in the memory of the script's process.
"""

import functools
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

from prime_rl.errors import UserError

PREFIX = "<script>:"
VARIABLE = "PRIME_RL_SCRIPT"  # tells a process where to read them

_objects: dict[str, Any] = {}  # in the script's process its own, and in another those that it has unpickled


def is_reference(name: str) -> bool:
    return name.startswith(PREFIX)


@contextmanager
def sharing(objects: Mapping[str, Any]) -> Iterator[None]:
    """Let this process, and those that it starts meanwhile, `resolve` these objects by their references."""
    import cloudpickle

    pickles = {}
    for reference, value in objects.items():
        try:
            pickles[reference] = cloudpickle.dumps(value)
        except Exception as error:  # each object's own way of being pickled may raise anything
            raise UserError(
                f"`{reference.removeprefix(PREFIX)}` can't be sent to the run's processes: {error}. Make clients, "
                "locks and open files inside the function, or put it in a file and name it as `file.py:function`."
            ) from error
    with open(os.memfd_create("prime-rl-script"), "wb") as file:
        cloudpickle.dump(([os.path.abspath(folder) for folder in sys.path], pickles), file)
        file.flush()
        _objects.update(objects)
        os.environ[VARIABLE] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        try:
            yield
        finally:
            del os.environ[VARIABLE]
            _objects.clear()


def resolve(reference: str) -> Any:
    if reference not in _objects:
        import cloudpickle

        place = os.environ.get(VARIABLE)
        folders, pickles = cloudpickle.loads(Path(place).read_bytes()) if place else ([], dict[str, bytes]())
        if reference not in pickles:
            raise UserError(
                f"`{reference.removeprefix(PREFIX)}` was in the memory of the script that trained this run. Repeat "
                "its call of `train`, or name a file in place of it."
            )
        sys.path += [folder for folder in folders if folder not in sys.path]  # for the modules that the script imports
        _objects[reference] = cloudpickle.loads(pickles[reference])
    return _objects[reference]


def function_digest(reference: str) -> str:
    """Of its code, and of the constants and the script's functions that it uses. Its place in a file doesn't count."""
    return hashlib.sha256(ascii(_outline(resolve(reference), [])).encode()).hexdigest()[:16]


def _outline(value: Any, seen: list[Any]) -> Any:
    """Any other object counts only by its type. `seen` begins with the function whose digest this is."""
    if any(value is each for each in seen):
        return None
    match value:
        case None | int() | float() | str() | bytes():
            return value
        case re.Pattern():
            return value.pattern, value.flags
        case tuple():
            return [_outline(item, seen) for item in value]
        case list() | dict():
            return _outline(tuple(value.items() if isinstance(value, dict) else value), [*seen, value])
        case set() | frozenset():
            return sorted(ascii(_outline(item, seen)) for item in value)
        case CodeType():
            return [value.co_code, value.co_names, _outline(value.co_consts, seen)]
        case functools.partial():
            return _outline((value.func, value.args, tuple(value.keywords.items())), seen)
        case MethodType():
            return _outline(value.__func__, seen)
        case FunctionType() if value.__globals__ is getattr(inspect.unwrap([*seen, value][0]), "__globals__", None):
            seen.append(value)
            used = [value.__globals__.get(name) for name in sorted(_names(value.__code__))]
            used += [cell.cell_contents for cell in value.__closure__ or ()]
            return _outline(
                (value.__code__, value.__defaults__, tuple((value.__kwdefaults__ or {}).items()), *used), seen
            )
    if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # by a library's decorator
        return _outline(wrapped, seen)
    if not seen and isinstance(value, type):  # a curriculum
        return [_outline(each, []) for each in vars(value).values() if isinstance(each, FunctionType)]
    if not seen and isinstance(type(value).__call__, FunctionType):
        return _outline((type(value).__call__, tuple(vars(value).items())), seen)
    return type(value).__name__


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))
