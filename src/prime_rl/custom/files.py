"""Users' Python files as modules, under names by which any process can import them.

A file's module is a submodule of this one, and its name spells the file's path. So it hides no other module, a spawned
process finds its functions when it unpickles them, and `python -m` runs it, as verifiers does a tool server.
"""

import importlib.util
import os
import re
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

__path__: list[str] = []  # makes this a package

# By path, as first read. A process that is given these runs the same code, though a file has been edited since.
file_contents: dict[str, bytes] = {}


def import_file(path: Path) -> ModuleType:
    """Run the file at an absolute path, unless this process has done so."""
    spelt = re.sub(rb"[^A-Za-z0-9]", lambda other: b"_%02x" % ord(other[0]), bytes(path)).decode()
    if (name := f"{__name__}.{spelt}") not in sys.modules:
        # `import_module` would hold a lock meanwhile, for which a pool that the file uses on import would wait.
        loader = _Loader(name, str(path))
        sys.modules[name] = module = importlib.util.module_from_spec(loader.spec())
        try:
            loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            file_contents.pop(str(path), None)
            raise
    return sys.modules[name]


class _Loader(SourceFileLoader):
    def spec(self) -> ModuleSpec:
        spec = importlib.util.spec_from_file_location(self.name, self.path, loader=self)
        assert spec is not None
        return spec

    def get_code(self, fullname: str) -> CodeType:
        if self.path not in file_contents:
            file_contents[self.path] = self.get_data(self.path)
        return compile(file_contents[self.path], self.path, "exec", dont_inherit=True)


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, spelt = name.rpartition(".")
        if package != __name__:
            return None
        file = os.fsdecode(re.sub(rb"_([0-9a-f]{2})", lambda code: bytes([int(code[1], 16)]), spelt.encode()))
        return _Loader(name, file).spec() if os.path.isabs(file) else None


sys.meta_path.append(_Finder())
