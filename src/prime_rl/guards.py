"""Code that leans on a library's internals checks first that they are the ones it was written against.

fingerprints.json has a hash of each, and its library's version. scripts/refresh_fingerprints.py writes it.
"""

import hashlib
import inspect
import json
import pkgutil
import re
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from prime_rl.errors import UserError

FILE = Path(__file__).with_name("fingerprints.json")
RECORDED: dict[str, dict[str, str]] = json.loads(FILE.read_bytes())
DECLARED: set[str] = set()  # by the modules that have been imported


def fingerprint(target: str) -> str:
    """A short hash of the source of "module:Class.method", seen through any wrappers. A class or module works too."""
    try:
        source = inspect.getsource(pkgutil.resolve_name(target))
    except (ModuleNotFoundError, AttributeError, OSError, TypeError) as error:
        return f"unreadable: {error}"
    return hashlib.sha256(source.encode()).hexdigest()[:8]


def library_of(target: str) -> str:
    return re.split("[.:]", target)[0]


class Guard:
    """`user` relies on the source of these `targets`, which are of one library."""

    def __init__(self, user: str, targets: Iterable[str], error: type[UserError] = UserError) -> None:
        self._user, self._targets, self._error = user, sorted(set(targets)), error
        DECLARED.update(self._targets)

    def check(self) -> None:
        if changed := [target for target in self._targets if fingerprint(target) != RECORDED["sources"].get(target)]:
            library = library_of(changed[0])
            supported = RECORDED["versions"][library]
            raise self._error(
                f"{self._user} supports {library} {supported}, and the installed {version(library)} differs in "
                f"{', '.join(changed)}. Install an unmodified {library}=={supported}."
            )
