"""Taking the digests of what a run is made from, and holding a resume to them."""

import ast
import hashlib
import importlib.machinery
import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from msgspec.structs import replace

from prime_rl import script
from prime_rl.configs.secrets import hide_secrets
from prime_rl.configs.sources import SourceConfig
from prime_rl.configs.spec import Spec
from prime_rl.configs.tree import flatten
from prime_rl.errors import UserError
from prime_rl.files.atomic import write_atomically
from prime_rl.files.records import write_record
from prime_rl.models.local import cache_entry
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.provenance import Digests, Inputs, Provenance, read_inputs

STARTING_MODEL = "starting model"
LIBRARIES = ("prime_rl", "verifiers")


def table_name(source: SourceConfig, *, is_eval: bool) -> str:
    return f"the {'eval ' * is_eval}table {source.name}"


def held_out_name(table: str) -> str:
    return f"{table} (held out)"


def take_inputs(spec: Spec, model: Path, teachers: Mapping[str, Path], rows: Digests) -> Inputs:
    """`teachers` has the folders of those that the trainer holds, and `rows` the digests that the preflight took."""
    train, evals = spec.orchestrator.sources() if spec.orchestrator else ([], [])
    functions = [spec.trainer.loss.import_path if spec.trainer else None]
    functions += [algo.import_path for algo in spec.algos.values()]
    functions += [source.curriculum.sampler.import_path for source in train if source.curriculum]
    functions += [name for source in (*train, *evals) for name in _code_of(source)]
    origins = {name: origin for name in dict.fromkeys(functions) if name and (origin := _code_digest(name))}
    files = sorted(set(origins.values()))  # two may have one name
    code = {name: "+".join(digest for _, digest in its) for name, its in groupby(files, itemgetter(0))}
    scoring = [origins[name][0] for source in evals or train for name in _code_of(source) if name in origins]
    scoring += [held_out_name(table_name(source, is_eval=bool(evals))) for source in evals or train if source.data]
    models = {} if spec.model.random or spec.from_run else {STARTING_MODEL: _weights_digest(model)}
    for source, algo in spec.algos.items():
        if (teacher := algo.teacher) and (teacher.served or teacher.name in teachers):
            digest = (
                short_digest([teacher.name.encode()]) if teacher.served else _weights_digest(teachers[teacher.name])
            )
            models[f"teacher of {source}"] = digest
    data = rows | {name: files_digest(files) for source in (*train, *evals) for name, files in _data_of(source)}
    rewards = {each.name: [reward.model_dump(mode="json") for reward in each.rewards] for each in evals or train}
    return Inputs(data=data, code=code, models=models, scoring=sorted(set(scoring)), rewards=hide_secrets(rewards))


def edits_since_launch(inputs: Inputs, folder: RunFolder) -> list[str]:
    """A line for each edit to the data and code of a run that has trained weights. Other weights are refused."""
    if not (launches := read_inputs(folder)) or not (steps_in(folder.checkpoints) or folder.weights.exists()):
        return []
    edited = inputs.edited_since(launches[-1])
    if models := [name for name in edited if name in inputs.models]:
        raise UserError(
            f"Can't resume with another {models[0]}: its weights are not those that the run began with. "
            "Put them back, or start a new run."
        )
    lines = [f"Changed: {name} has been edited." for name in edited]
    if set(edited) & set(inputs.scoring):
        lines.append("Evals from here on can't be compared with the earlier ones. `evals RUN` scores all steps anew.")
    return lines


def record_inputs(inputs: Inputs, folder: RunFolder, start_step: int = 0) -> None:
    """Call it once the folder has been rewound to `start_step`."""
    earlier = [replace(each, start_step=min(each.start_step, start_step)) for each in read_inputs(folder) if start_step]
    evals = [step for step in steps_in(folder.reports) if folder.report(step, "eval").exists()]
    own = replace(inputs, start_step=start_step, earlier_evals=evals)
    write_record(folder.provenance, Provenance(launches=[*earlier, own]))


def files_digest(paths: Iterable[Path]) -> str:
    """Of their contents. A folder stands for the files in it."""
    files = [each for path in paths for each in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    return short_digest(_file_digest(file) for file in files if not file.is_dir())


def _file_digest(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}") from error


def short_digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _weights_digest(model: Path) -> str:
    """It is remembered for as long as the files are untouched, since reading a large model takes minutes."""
    files = sorted(file.resolve() for file in model.glob("*.safetensors"))
    remembered = cache_entry("digests", [(str(file), file.stat().st_ctime_ns) for file in files])
    if not remembered.exists():
        write_atomically(remembered, short_digest(sorted(map(_file_digest, files))).encode())
    return remembered.read_text()


def _data_of(source: SourceConfig) -> Iterator[tuple[str, list[Path]]]:
    """The files and local datasets that a taskset's settings name. Each is called by its key, which is no secret."""
    for key, value in flatten(source.env.get("taskset", {})).items():
        with suppress(OSError, ValueError, RuntimeError):  # it is some other text
            path = Path(value).expanduser() if isinstance(value, str) and key != "id" else None
            if path and (path.is_file() or (key.endswith("dataset") and value and path.is_dir())):
                yield f"the `{key}` of {source.name}", [path]


def _code_of(source: SourceConfig) -> list[str]:
    plugins = [value for key, value in flatten(source.env).items() if key.rpartition(".")[2] == "id"]
    functions = [reward.function for reward in source.rewards if not reward.function.isidentifier()]
    return [*(name for name in (*plugins, source.agent) if isinstance(name, str)), *functions]


def _code_digest(name: str) -> tuple[str, str] | None:
    """The file or package that a function or a plugin is from, and its digest. None for a built-in one."""
    if script.is_reference(name):
        return name, script.function_digest(name)
    if (file := name.rsplit(":", 1)[0]).endswith(".py"):
        path = Path(file).expanduser()
        return (path.name, files_digest(_with_imports(path))) if path.is_file() else None
    package = file.rpartition("/")[2].partition(".")[0].replace("-", "_")
    if package in LIBRARIES or not package.isidentifier():
        return None
    spec = importlib.util.find_spec(package) or importlib.machinery.PathFinder.find_spec(package, [str(Path.cwd())])
    if spec and spec.submodule_search_locations:
        return package, files_digest(sorted(Path(next(iter(spec.submodule_search_locations))).rglob("*.py")))
    return (
        (package, files_digest(_with_imports(Path(spec.origin))))
        if spec and spec.has_location and spec.origin
        else None
    )


def _with_imports(file: Path) -> list[Path]:
    """A file, and those beside it that it imports, directly or not."""
    found = [file]
    for each in found:
        with suppress(SyntaxError, ValueError):  # loading it will say so
            for node in ast.walk(ast.parse(each.read_bytes())):
                modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
                for module in [node.module or ""] if isinstance(node, ast.ImportFrom) else modules:
                    if top := module.partition(".")[0]:
                        local = [*file.parent.glob(f"{top}.py"), *sorted(file.parent.glob(f"{top}/**/*.py"))]
                        found += [path for path in local if path not in found]
    return found
