"""Print how the libraries' code that we rely on has changed since its fingerprints were taken, and take them again.

Run it after installing another vLLM, verifiers or transformers, or after declaring a new `Guard`. Read what it prints
before you commit the result. It downloads the earlier version of each library that has changed.
"""

import ast
import difflib
import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import prime_rl
from prime_rl import guards


def current() -> dict[str, dict[str, str]]:
    for module in pkgutil.walk_packages(prime_rl.__path__, "prime_rl."):
        if re.search(r"\b(Guard|Patch)\(", Path(module.module_finder.find_spec(module.name).origin).read_text()):
            importlib.import_module(module.name)
    targets = sorted(guards.DECLARED)
    return {
        "versions": {library: version(library).partition("+")[0] for library in map(guards.library_of, targets)},
        "sources": {target: guards.fingerprint(target) for target in targets},
    }


def source_in(packages: Path, target: str) -> list[str]:
    """The target's lines in another install, at the place where this one defines it."""
    found = inspect.unwrap(pkgutil.resolve_name(target))
    module = inspect.getmodule(found)
    file = Path(module.__file__)
    path = packages / file.relative_to(file.parents[module.__package__.count(".") + 1])
    lines = path.read_text().splitlines() if path.exists() else []
    node = ast.parse("\n".join(lines))
    for name in [] if found is module else found.__qualname__.split("."):
        if not (node := next((each for each in node.body[::-1] if getattr(each, "name", None) == name), None)):
            return []
    if found is module:
        return lines
    return lines[min(each.lineno for each in (node, *node.decorator_list)) - 1 : node.end_lineno]


def main() -> None:
    now, before = current(), guards.RECORDED
    changed = [target for target, value in now["sources"].items() if before["sources"].get(target, value) != value]
    lost = {target: value for target, value in now["sources"].items() if value.startswith("unreadable")}
    with TemporaryDirectory() as packages:
        for library in set(map(guards.library_of, changed)):
            wanted = f"{library}=={before['versions'][library]}"
            subprocess.run(
                ["uv", "pip", "install", "-q", "--no-config", "--no-deps", "--target", packages, wanted], check=True
            )
        for target in (each for each in changed if each not in lost):
            new = inspect.getsource(pkgutil.resolve_name(target)).splitlines()
            print(*difflib.unified_diff(source_in(Path(packages), target), new, target, target, lineterm=""), sep="\n")
    if lost:
        sys.exit("\n".join(f"{target} is {value}" for target, value in lost.items()))
    guards.FILE.write_text(json.dumps(now, indent=1) + "\n")
    print(f"{len(changed)} of {len(now['sources'])} fingerprints have changed.")


if __name__ == "__main__":
    main()
