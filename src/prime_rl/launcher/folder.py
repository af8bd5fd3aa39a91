"""Taking hold of a run folder without harming anything in it."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tomli_w
from filelock import FileLock, Timeout

from prime_rl.configs.secrets import hide_secrets
from prime_rl.configs.spec import Spec
from prime_rl.configs.tree import flatten
from prime_rl.errors import UserError
from prime_rl.files.atomic import PARTIAL_SUFFIX, remove, write_atomically
from prime_rl.files.records import read_record, write_record
from prime_rl.launcher.console import log
from prime_rl.run.folder import RunFolder, inner_runs
from prime_rl.run.run import DEFAULTS_VERSION, LaunchInfo, RunInfo

LOCK_FILE = ".lock"
INPUT_KEYS = (
    *("model.name", "teacher.name", "data.name", "data.conversations", ".path", ".dataset"),
    *(".taskset.id", ".import_path", ".function"),
)


@contextmanager
def claim(spec: Spec) -> Iterator[RunFolder]:
    """Lock the run's folder, if this command may use it. Nothing in it changes until `begin`."""
    folder = RunFolder(spec.run_dir)
    _refuse_foreign(folder)
    with _locked(folder):
        if is_used(folder) and not (spec.resume or spec.clean or spec.dry_run):
            again = "--resume to go on, " if spec.command != "evals" else ""
            raise UserError(f"{folder.path} already holds a run. Add {again}--clean to delete it, or --run.name NAME.")
        if not spec.resume:
            _refuse_busy_arms(folder)
            _refuse_to_delete_inputs(spec, folder)
        yield folder


def begin(spec: Spec, folder: RunFolder) -> RunInfo:
    """Make a claimed folder that of a new run, unless this is a resume or a dry run. Call it after every check."""
    if not (folder.marker.exists() and (spec.resume or spec.dry_run)):
        # The marker is replaced first and never removed, so that a kill half way leaves the folder ours.
        run_id = uuid.uuid4().hex[:12]
        write_record(folder.marker, RunInfo(prime_rl_run_id=run_id, arm=spec.arm, defaults_version=DEFAULTS_VERSION))
        for entry in list(folder.path.iterdir()):
            if entry.name not in (LOCK_FILE, folder.marker.name):
                remove(entry)
    return read_record(folder.marker, RunInfo)


def save_config(spec: Spec, folder: RunFolder) -> None:
    """A dry run never replaces the config that a run was made with."""
    path = folder.config.with_name("dry_run.toml") if spec.dry_run and is_used(folder) else folder.config
    write_atomically(path, tomli_w.dumps(spec.settings).encode(), private=True)
    if path == folder.config:
        write_atomically(folder.shown_config, tomli_w.dumps(hide_secrets(spec.settings)).encode())
    if spec.dry_run:
        log(f"The config is valid. Resolved: {path}")


def save_spec(spec: Spec, folder: RunFolder) -> None:
    """Save what the run's processes read, and for others what it says about the model and the servers."""
    write_atomically(_spec_path(folder), json.dumps(spec.model_dump(mode="json")).encode(), private=True)
    model = spec.model
    write_record(
        folder.launch,
        LaunchInfo(model_dir=model.name, dtype=model.dtype, revisions=spec.revisions, servers=spec.servers),
    )


def load_spec(folder: RunFolder) -> Spec:
    try:
        return Spec.model_validate(json.loads(_spec_path(folder).read_bytes()))
    except FileNotFoundError:
        raise UserError(f"No launcher has started the run in {folder.path}.") from None


def _spec_path(folder: RunFolder) -> Path:
    return folder.config.with_name("spec.json")


def is_used(folder: RunFolder) -> bool:
    """Whether there is anything to lose. A start that failed before its first batch leaves nothing."""
    ours = {LOCK_FILE, folder.marker.name, folder.metrics.name, folder.base.name, "configs", "logs", "wandb"}
    empty = {path.name for path in (folder.batches, folder.reports, folder.broadcasts) if not _names_in(path)}
    entries = _names_in(folder.path)
    return bool(entries - ours - empty) or (folder.metrics.exists() and folder.metrics.stat().st_size > 0)


def _names_in(directory: Path) -> set[str]:
    return {entry.name for entry in directory.glob("*") if not entry.name.endswith(PARTIAL_SUFFIX)}


def _refuse_to_delete_inputs(spec: Spec, folder: RunFolder) -> None:
    """Models, data and code may all lie in the folder of an earlier run."""
    for key, value in flatten(spec.settings).items():
        if not (isinstance(value, str) and key.endswith(INPUT_KEYS)) or (
            key == "model.name" and "random" in spec.settings["model"]
        ):
            continue
        path = Path(value.rsplit(".py:", 1)[0] + ".py" * (".py:" in value)).expanduser()
        if os.path.exists(path) and path.resolve().is_relative_to(folder.path.resolve()):
            raise UserError(f"--clean would delete {path}, which this run needs as `{key}`. Choose another --run.name.")


def _refuse_foreign(folder: RunFolder) -> None:
    if folder.path.is_file():
        raise UserError(f"{folder.path} is a file, not a run folder. Choose another --run.name.")
    if _names_in(folder.path) - {LOCK_FILE}:
        try:
            read_record(folder.marker, RunInfo)
        except UserError as error:
            why = f" ({error})" if folder.marker.exists() else ""
            raise UserError(
                f"{folder.path} is not one of our run folders{why}, so it stays as it is. Choose another --run.name."
            ) from error


def _refuse_busy_arms(folder: RunFolder) -> None:
    for arm in inner_runs(folder):
        with _locked(arm):
            pass


@contextmanager
def _locked(folder: RunFolder) -> Iterator[None]:
    lock = FileLock(folder.path / LOCK_FILE)
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"Another launcher is using {folder.path}. Stop it, or choose another --run.name.") from error
    except OSError as error:
        raise UserError(f"Can't use {folder.path}: {error.strerror}. Choose another --output-dir.") from error
    try:
        yield
    finally:
        lock.release()
