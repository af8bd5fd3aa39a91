"""How a task gets from the orchestrator to a worker: by cloudpickle, over their socket. The bytes are never stored."""

import functools
import io
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import cloudpickle
import verifiers.v1 as vf

from prime_rl.errors import UserError, shortened

Name = tuple[str, ...]  # a module and its attribute, where "" is the taskset. With no attribute, the taskset itself
ADVICE = "Make that object on import, in the taskset's `__init__` or in the task's `setup`."


class TaskCodec:
    """A task is copied with all that it holds, but for its taskset and what can't be copied, such as a client.

    If the taskset or its module has a name for such an object, the task gets the worker's own object of that name.
    """

    def __init__(self, taskset: vf.Taskset) -> None:
        self._taskset = taskset
        self._names: dict[int, tuple[Name, object]] = {}  # by id. Holding each object keeps its id from being reused

    def encode(self, task: vf.Task) -> bytes:
        try:
            return self._pickled(task)
        except Exception:  # each kind of object refuses in its own way
            self._names = {id(each): (name, each) for name, each in self._named(task) if not _can_be_copied(each)}
        try:
            return self._pickled(task)
        except Exception as error:
            problem = f"can't be copied to the process that runs it: {shortened(str(error))}"
            raise UserError(f"A task of the class {type(task).__name__} {problem}. {ADVICE}") from error

    def decode(self, encoded: bytes) -> vf.Task:
        try:
            return _Unpickler(encoded, self._taskset).load()
        except Exception as error:
            problem = f"holds an object that the process which runs it can't make: {shortened(str(error))}"
            raise UserError(f"A task of {type(self._taskset).__name__} {problem}. {ADVICE}") from error

    def _pickled(self, task: vf.Task) -> bytes:
        _Pickler(encoded := io.BytesIO(), type(self._taskset), self._names).dump(task)
        return encoded.getvalue()

    def _named(self, task: vf.Task) -> Iterator[tuple[Name, object]]:
        modules = {kind.__module__: sys.modules.get(kind.__module__) for kind in (type(task), type(self._taskset))}
        for place, owner in {"": self._taskset, **modules}.items():
            yield from (((place, name), each) for name, each in getattr(owner, "__dict__", {}).items())


def _can_be_copied(each: object) -> bool:
    try:
        cloudpickle.dumps(each)
    except Exception:
        return False
    return True


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, taskset: type[vf.Taskset], names: dict[int, tuple[Name, object]]) -> None:
        super().__init__(file)
        self._taskset, self._names = taskset, names

    def persistent_id(self, each: object) -> Name | None:
        if type(each) is self._taskset:  # a view of it, such as a shuffled one, is another object
            return ("",)
        return self._names[id(each)][0] if id(each) in self._names else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, encoded: bytes, taskset: vf.Taskset) -> None:
        super().__init__(io.BytesIO(encoded))
        self._taskset = taskset

    def persistent_load(self, name: Name) -> Any:
        return functools.reduce(getattr, name[1:], sys.modules[name[0]] if name[0] else self._taskset)
