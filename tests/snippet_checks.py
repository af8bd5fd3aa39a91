"""A check for each kind of code in the docs. Each uses the real parser or model, and stops before any work is done.

They run in a scratch folder that has the checkout's folders. A config that is not one of ours, and any run, is the
reader's own, and gets a stand-in.
"""

import argparse
import ast
import builtins
import csv
import importlib.util
import inspect
import json
import multiprocessing
import pkgutil
import re
import runpy
import subprocess
import sys
import tomllib
from contextlib import suppress
from functools import cache, reduce
from pathlib import Path
from unittest.mock import patch

from prime_rl.configs.commands import EvalsConfig, RLConfig, SFTConfig
from prime_rl.configs.layers import SHIPPED_CONFIGS, Layer, find_config
from prime_rl.configs.loading import load_config, validate
from prime_rl.configs.spec import compile_spec
from prime_rl.configs.tree import nest, tables, type_at
from prime_rl.entrypoints.command import command
from prime_rl.errors import UserError
from prime_rl.inference import server
from prime_rl.launcher.paired import arm_configs
from tests.manual import ROOT, SHELLS, commands

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
ENTRY_POINTS = PROJECT["project"]["scripts"]
FOLDERS = ("configs", "examples", "scripts", "benchmarks", "tests", ".ci")
STAND_IN_RUN = ROOT / "tests/stored/v2"
STAND_IN_SOURCE = {"data": {"path": "my.csv"}, "rewards": ["exact_match"]}
PLACEHOLDERS = {"N": "1"}
# Their arguments are not ours to check.
OTHER_PROGRAMS = {"cat", "cd", "cp", "curl", "echo", "export", "git", "head", "kill", "ls", "mkdir", "openssl"}
OTHER_PROGRAMS |= {"pip", "sbatch", "source", "ssh", "tail", "uv", "wandb"}
PROGRAMS = {*ENTRY_POINTS, "python", "pytest", "vllm", *OTHER_PROGRAMS}
# A Python block that imports only these reads no model, calls no server and patches nothing, so it can be run.
SELF_CONTAINED = r"(base64|io|json|math|re|struct|zlib|numpy|torch|verifiers|prime_rl\.(?!inference)\w+)(\.|$)"


class Parsed(BaseException):
    """Ends a command once it has accepted its arguments."""


def check(snippet, page):
    """Raises if the snippet is wrong, or of an unknown kind. `page` is the text around it."""
    kind, text = snippet.kind, snippet.text
    _check_excerpt(snippet)
    if snippet.file and "/" not in snippet.file:
        Path(snippet.file).write_text(text)  # as the reader does, for the page's later commands
    if kind in SHELLS:
        check_shell(text)
    elif kind == "console":
        check_shell("\n".join(re.findall(r"^\$ ((?:.*\\\n)*.*)", text, re.MULTILINE)))
    elif kind == "toml":
        check_toml(text)
    elif kind == "python" and page.startswith("# Architecture"):
        ast.parse(text)  # an excerpt, which test_docs.py holds to the source
    elif kind == "python":
        check_python(text, page)
    elif kind == "json":
        for document in text.splitlines() if re.match(r"{.*}\n", text) else [text]:
            json.loads(document)
    elif kind == "csv":
        assert len({len(row) for row in csv.reader(text.splitlines())}) == 1, "its rows differ in length"
    elif kind == "inline":
        _check_span(text)
    elif kind in ("indented", "text"):  # formulas, diagrams and output, unless it turns out to be more
        _check_plain_block(text)
    else:
        assert kind == "mermaid", f"there is no check for a block in the language {kind!r}"


def _check_excerpt(snippet):
    """A block that shows one of the examples has no line that the file lacks."""
    shown = [line for line in snippet.text.splitlines() if line != f"# {snippet.file}"]
    for name in re.findall(r"examples/[\w.]+\w", f"{snippet.lead} {snippet.file}"):
        lines = (ROOT / name).read_text().splitlines()
        if name == snippet.file or shown[0] == lines[0]:
            lacking = [line for line in shown if line.strip() not in ("", "...", *map(str.strip, lines))]
            assert not lacking, f"{name} is different: {lacking}"


def _is_command(line):
    words = re.sub(r"^(\w+=\S* )+", "", line).split()
    if len(words) < 2:
        return False
    is_known = words[0] in PROGRAMS or re.fullmatch(r"(scripts|benchmarks|\.ci)/\S+", words[0])
    return bool(is_known or (re.fullmatch(r"[a-z][\w-]+", words[0]) and re.fullmatch(r"@|--\w\S*", words[1])))


def _check_span(text):
    if re.fullmatch(r"(scripts|benchmarks|examples|tests|configs/\w+)/[\w/]+\.\w+", text):  # a run has a `configs` too
        assert (ROOT / text).exists(), "there is no such file"
    elif re.match(r"--[\w-]+\.\S+ \S|--no-[\w-]+\.[a-z.-]+( |$)|@ \S", text):  # to be added to a command
        starts = ["rl @ reverse_text/tiny", "rl @ paired/replay_tiny --paired.grid.trainer.optim.lr 1,2", "sft"]
        _any_passes(lambda start: check_shell(f"{start} {text}"), starts)
    elif _is_command(text):
        check_shell(re.sub(r"--join$", "--join RUN", text))


def _check_plain_block(text):
    with suppress(tomllib.TOMLDecodeError):
        tomllib.loads(text)
        return check_toml(text)
    lines = [line.removeprefix("$ ") for line in text.replace("\\\n", " ").splitlines()]
    check_shell("\n".join(filter(_is_command, lines)))


def _any_passes(attempt, cases):
    """Raises the first case's error if none does."""
    errors = []
    for case in cases:
        try:
            return attempt(case)
        except UserError as error:
            errors.append(error)
    raise errors[0]


def check_toml(text):
    """It is a config of `rl`, `sft` or `evals`, or an addition to one, or else the keys of one of their tables."""
    data = tomllib.loads(text)
    bases = data.pop("extends", [])
    bases = [word for base in (bases if isinstance(bases, list) else [bases]) for word in ("@", _config_file(base))]
    places = [(model, []) for model in (RLConfig, SFTConfig, EvalsConfig)]
    if not re.search(r"^\[", text, re.MULTILINE):
        places += [(model, prefix) for model, prefix in _tables() if all(type_at(model, [*prefix, k]) for k in data)]

    def attempt(case):
        files, (model, prefix) = case
        below = load_config(model, files).as_data() if files else {}
        if prefix and "source" in prefix:
            below = nest(prefix[: prefix.index("source") + 1], [STAND_IN_SOURCE])
        _check_config(validate(model, [Layer("a stand-in", below), Layer("the block", nest(prefix, data))]))

    _any_passes(attempt, [(bases, place) for place in places] + [(bases or ["@", _config_file("my.toml")], places[0])])


@cache
def _tables():
    prefixes = [(model, prefix) for model in (RLConfig, SFTConfig) for prefix, _, _ in tables(model) if prefix]
    return [(model, prefix.replace(".N.", ".0.").split(".")[:-1]) for model, prefix in prefixes]


def _check_config(config, command=None):
    """What the launcher and the server check later."""
    compile_spec(config, command)
    if isinstance(config, RLConfig) and config.paired:
        for _, arm in arm_configs(config, config.paired, group="docs"):
            compile_spec(arm)
    if isinstance(config, RLConfig) and config.inference.vllm:
        server.parse_options(config.inference.vllm)


def _config_file(name):
    ours = {*FOLDERS, *(folder.name for folder in SHIPPED_CONFIGS.iterdir())}
    if name.split("/")[0] in ours or Path(name).exists():
        return str(find_config(name))
    Path("stand_in.toml").write_text('extends = "examples/largest.toml"')
    return "stand_in.toml"


def check_shell(script):
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    for words in commands(script):
        check_command([PLACEHOLDERS.get(word, word) for word in words])


def check_command(words):
    match words:
        case ["uv", "run", "--group", group, *rest]:
            assert group in PROJECT["dependency-groups"], f"there is no dependency group {group}"
            check_command(rest)
        case ["uv", "run", *rest] if rest:
            check_command(rest)
        case [name, *arguments] if name in ENTRY_POINTS:
            _check_our_command(name, arguments)
        case ["python", "-m", module, *_]:
            assert importlib.util.find_spec(module), f"there is no module {module}"
        case ["python", "-c", code]:
            compile(code, "python -c", "exec")
        case ["python", "-m"]:
            pass
        case ["python", path, *arguments] | [path, *arguments] if path.split("/")[0] in FOLDERS:
            _check_script(ROOT / path, arguments)
        case ["python", path, *_]:
            assert Path(path).exists(), f"no earlier block begins with `# {path}`"
        case ["pytest", *arguments]:
            _check_pytest(arguments)
        case ["vllm", "serve", *arguments]:
            _vllm_parser().parse_args(arguments)
        case [program, *_]:
            assert program in OTHER_PROGRAMS, f"there is no check for the program {program!r}"


def _parse_only(main, argv):
    """Call a program's `main`, and end it as soon as argparse or `command` has accepted its arguments."""
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(*arguments, **options):
        parse_args(*arguments, **options)
        raise Parsed

    with patch.object(sys, "argv", argv), patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop):
        try:
            main()
        except SystemExit as exit:
            assert not exit.code, "its arguments are refused: see the captured stderr"  # or it has printed its help
        except Parsed:
            pass


def _check_our_command(name, arguments):
    main = pkgutil.resolve_name(ENTRY_POINTS[name])
    if "--help" in arguments:
        return

    def load_and_stop(*positional, **named):
        given = inspect.signature(command).bind(*positional, **named)
        given.apply_defaults()
        model, words = given.arguments["model"], list(arguments)
        if name == "evals" and not words[0].startswith(("@", "--")):
            words[0] = str(STAND_IN_RUN)
        for index in [index + 1 for index, word in enumerate(words[:-1]) if word == "@"]:
            words[index] = _config_file(words[index])
        if not issubclass(model, RLConfig):  # the stand-in is a config of `rl`
            Path("stand_in.toml").write_text("")
        _check_config(given.arguments["load"](model, words), name)

    def join_nothing(role, path):
        pass

    with patch.dict(main.__globals__, command=load_and_stop, join=join_nothing):
        _parse_only(main, [name, *arguments])


def _check_script(path, arguments):
    source = path.read_text()
    if arguments and ".parse_args(" in source:
        child = multiprocessing.get_context("fork").Process(target=_parse_script, args=(path, arguments))
        child.start()  # apart, since a script sets variables and hides modules as it is imported
        child.join()
        assert child.exitcode == 0, "its arguments are refused: see the captured stderr"
    elif arguments:
        assert re.search(rf"{path.name} .*\b{re.escape(arguments[0])}\b", source), (
            "its usage does not have that argument"
        )


def _parse_script(path, arguments):
    sys.path.insert(0, str(path.parent))
    _parse_only(lambda: runpy.run_path(str(path), run_name="__main__"), [str(path), *arguments])


def _check_pytest(arguments):
    parser = argparse.ArgumentParser(prog="pytest")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument(
        "-m", choices=[line.split(":")[0] for line in PROJECT["tool"]["pytest"]["ini_options"]["markers"]]
    )
    parser.add_argument("-n", type=int)
    parser.add_argument("paths", nargs="*", type=lambda path: (ROOT / path).resolve(strict=True))
    parser.parse_args(arguments)


@cache
def _vllm_parser():
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser(prog="vllm serve"))


def check_python(code, page):
    """A block that can stand alone is run. In any other, what it takes from prime_rl exists and fits its calls."""
    nodes = list(ast.walk(ast.parse(code)))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {node: getattr(node, "module", node.names[0].name) for node in imports}
    given = _free_names(nodes)
    if not given and all(re.match(SELF_CONTAINED, module) for module in modules.values()):
        Path("block.py").write_text(code)
        runpy.run_path("block.py")
        return
    for name in given - {"httpx", "np", "torch", "url", *sys.stdlib_module_names}:
        assert re.search(rf"\b{name}\b", page.replace(code, "")), f"{name} is not defined, and the page never names it"
    ours = {}
    for node in imports:
        if modules[node].startswith("prime_rl"):
            exec(ast.unparse(node), ours)
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        first, *attributes = ast.unparse(call.func).split(".")
        if first in ours and all(map(str.isidentifier, attributes)):
            signature = inspect.signature(reduce(getattr, attributes, ours[first]))
            unpacks = any(isinstance(each, ast.Starred) for each in call.args) or not all(k.arg for k in call.keywords)
            if not unpacks:
                signature.bind(*call.args, **{keyword.arg: keyword for keyword in call.keywords})


def _free_names(nodes):
    read, bound = set(), set(dir(builtins))
    for node in nodes:
        if isinstance(node, ast.Name):
            (read if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.alias):
            bound.add(node.asname or node.name.split(".")[0])
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler):
            bound.add(node.name)
    return read - bound
