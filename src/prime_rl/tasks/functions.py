"""Users' files and functions: loading them so that any process can, and naming the line at which they fail.

A file's module is a submodule of this one, and its name spells the file's path. So it hides no other module, a spawned
process finds its functions when it unpickles them, and `python -m` runs it, as verifiers does a tool server.
"""

import builtins
import dis
import importlib.util
import inspect
import linecache
import os
import pkgutil
import re
import reprlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from prime_rl import script
from prime_rl.errors import UserError, shortened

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


class LoadedFunction:
    """A function, or its import path, whose faults become a `UserError` with its file and line."""

    def __init__(self, title: str, function: str | Callable[..., Any]) -> None:
        self.title = title
        self.function = self._load(function) if isinstance(function, str) else function
        self.file, self.line = _definition(self.function)

    def fault(self, problem: str, line: int | None = None) -> UserError:
        return UserError(f"{self.file}, line {line or self.line}: the {self.title} {problem}.")

    def wrong_result(self, result: Any, expected: str) -> UserError:
        shape = getattr(result, "shape", None)
        found = reprlib.repr(result) if shape is None else f"a {type(result).__name__} of shape {tuple(shape)}"
        return self.fault(f"must return {expected}, and returned {found}")

    def require_list(self, result: Any, expected: str) -> None:
        """A tuple, an array or a tensor of one axis will do."""
        if not hasattr(result, "__len__") or isinstance(result, str | Mapping | Set) or getattr(result, "ndim", 1) != 1:
            raise self.wrong_result(result, expected)

    @contextmanager
    def blamed(self, occasion: str = "") -> Iterator[None]:
        """Put an exception down to the function, at the last line of its file that ran."""
        try:
            yield
        except (Exception, SystemExit) as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.file]
            problem = f"{occasion}: {_describe(error)}" if occasion else f"raised {_describe(error)}"
            raise self.fault(problem, lines[-1] if lines else None) from error

    def require_signature(self, called: Any, name: str, arguments: list[str], kwargs: Mapping[str, Any]) -> None:
        """`called` is the function itself, or the method `name` of its object."""
        try:
            inspect.signature(called).bind(*arguments, **kwargs)
        except (TypeError, ValueError) as error:
            call = ", ".join([*arguments, *(f"{key}=..." for key in kwargs)])
            raise self.fault(f"can't be called with {name}({call}): {error}", _definition(called)[1]) from error

    def require_names(self) -> None:
        """Find a misspelt name in a function that can't be tried out. A file with a `global` may yet define it."""
        function = inspect.unwrap(self.function)
        if not inspect.isfunction(function) or re.search(r"\bglobals?\b", "".join(linecache.getlines(self.file))):
            return
        codes, known = [function.__code__], {*function.__globals__, *dir(builtins)}
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            for each in dis.get_instructions(code):
                if each.opname == "LOAD_GLOBAL" and each.argval not in known:
                    raise self.fault(
                        f"uses `{each.argval}`, which is not defined", each.positions and each.positions.lineno
                    )

    def _load(self, import_path: str) -> Callable[..., Any]:
        if script.is_reference(import_path):
            return script.resolve(import_path)
        source, _, name = import_path.rpartition(":" if ":" in import_path else ".")
        if not source or import_path.endswith(".py") or not name.isidentifier():
            raise UserError(f"The {self.title} must be given as `file.py:function` or `module.function`.")
        path = Path(source).expanduser().absolute()
        if (is_file := source.endswith(".py")) and not path.is_file():
            raise UserError(f"Can't load the {self.title}: there is no file {path}.")
        if (folder := str(path.parent if is_file else Path.cwd())) not in sys.path:
            sys.path.append(folder)  # last, so that a user's file can't hide a library
        try:
            module = import_file(path) if is_file else pkgutil.resolve_name(source)
        except (Exception, SystemExit) as error:
            raise UserError(f"{_place_in_module(error)}Can't load the {self.title}: {_describe(error)}.") from error
        if not callable(function := getattr(module, name, None)):
            own = [key for key, value in vars(module).items() if inspect.isfunction(value) and not key.startswith("_")]
            raise UserError(
                f"Can't load the {self.title}: {getattr(module, '__file__', source)} has no function `{name}`. "
                f"It has: {', '.join(own) or 'none'}."
            )
        return function


class UserFunction(LoadedFunction):
    """A custom loss or advantage, which takes one argument and `kwargs`."""

    def __init__(self, role: str, function: str | Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
        name = function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
        super().__init__(f"custom {role} `{name}`", function)
        self.kwargs = kwargs
        if inspect.iscoroutinefunction(self.function):
            raise self.fault("must be a plain function, not `async`")
        self.require_signature(self.function, "", ["inputs"], kwargs)

    def __call__(self, inputs: Any) -> Any:
        with self.blamed():
            return self.function(inputs, **self.kwargs)


def _definition(function: Any) -> tuple[str, int]:
    """Through decorators and partials. For an object that can be called, it is that of `__call__`."""
    function = inspect.unwrap(getattr(function, "func", function))
    if isinstance(function, type):  # a class stands where its first method does
        function = next(filter(inspect.isfunction, vars(function).values()), function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else (repr(function), 0)


def _place_in_module(error: BaseException) -> str:
    """The line at which the module that was being imported failed, if it was found at all."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    if frames:
        return f"{frames[0].filename}, line {frames[0].lineno}: "
    return f"{error.filename}, line {error.lineno}: " if isinstance(error, SyntaxError) else ""


def _describe(error: BaseException) -> str:
    return shortened(str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}").rstrip(".: ")
