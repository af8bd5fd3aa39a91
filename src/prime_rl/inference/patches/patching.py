"""How a patch is applied: check the vLLM code that it relies on, wrap it once, and record the patch as active."""

import functools
import hashlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from prime_rl.errors import UserError
from prime_rl.inference.plugins import SUPPORTED_VLLM

_active: set[str] = set()


class PatchError(UserError):
    """A patch cannot be applied safely."""


def active_patches() -> list[str]:
    """The names of the patches applied in this process."""
    return sorted(_active)


@dataclass(frozen=True)
class Patch:
    """vLLM's code is named as "module:Class.method" throughout."""

    name: str
    wrappers: Mapping[str, Callable[..., Any]]
    """Each is called with the function that it wraps, and then that function's arguments."""
    fingerprints: Mapping[str, str]
    """The source that the patch was written against: what it wraps, and what it assumes of the code around that."""
    marker: str
    """An attribute set on each wrapper, so that none is installed twice."""

    def apply(self) -> None:
        self.check()
        for target, wrapper in self.wrappers.items():
            self._wrap(target, wrapper)
        _active.add(self.name)

    def check(self) -> None:
        found = {target: fingerprint(target) for target in {*self.wrappers, *self.fingerprints}}
        changed = [f"{target} (now {now})" for target, now in found.items() if now != self.fingerprints.get(target)]
        if changed:
            raise PatchError(
                f"The {self.name} patch supports vLLM {SUPPORTED_VLLM}, and the installed {version('vllm')} differs in "
                f"{', '.join(sorted(changed))}. Install an unmodified vllm=={SUPPORTED_VLLM}."
            )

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


def fingerprint(target: str) -> str:
    """A short hash of a function's source, seen through any wrappers."""
    try:
        source = inspect.getsource(pkgutil.resolve_name(target))
    except (ModuleNotFoundError, AttributeError, OSError, TypeError) as error:
        return f"unreadable: {error}"
    return hashlib.sha256(source.encode()).hexdigest()[:8]
