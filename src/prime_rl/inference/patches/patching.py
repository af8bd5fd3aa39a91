"""How a patch is applied: check the vLLM code that it relies on, wrap it once, and record the patch as active."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prime_rl.errors import UserError
from prime_rl.guards import Guard

_active: set[str] = set()


class PatchError(UserError):
    """A patch cannot be applied safely."""


def active_patches() -> list[str]:
    """The names of the patches applied in this process."""
    return sorted(_active)


@dataclass
class Patch:
    """vLLM's code is named as "module:Class.method" throughout."""

    name: str
    wrappers: Mapping[str, Callable[..., Any]]
    """Each is called with the function that it wraps, and then that function's arguments."""
    marker: str
    """An attribute set on each wrapper, so that none is installed twice."""
    relies_on: Sequence[str] = ()
    """The code around what it wraps, of which it assumes something."""

    def __post_init__(self) -> None:
        self._guard = Guard(f"The {self.name} patch", [*self.wrappers, *self.relies_on], PatchError)

    def apply(self) -> None:
        self._guard.check()
        for target, wrapper in self.wrappers.items():
            self._wrap(target, wrapper)
        _active.add(self.name)

    def _wrap(self, target: str, wrapper: Callable[..., Any]) -> None:
        path, _, name = target.rpartition(".")
        owner = pkgutil.resolve_name(path)
        attribute = inspect.getattr_static(owner, name)
        is_classmethod = isinstance(attribute, classmethod)
        original = attribute.__func__ if is_classmethod else attribute
        if getattr(original, self.marker, False):
            return

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(patched, self.marker, True)
        setattr(owner, name, classmethod(patched) if is_classmethod else patched)
