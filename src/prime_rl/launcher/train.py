"""`prime_rl.train`: a whole run from a script or a notebook."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from prime_rl import script
from prime_rl.configs.commands import ResumeConfig, RLConfig
from prime_rl.configs.layers import Layer, file_layers, find_config
from prime_rl.configs.loading import named_after_file, validate
from prime_rl.configs.secrets import scrub
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError
from prime_rl.launcher.console import interruptible, log
from prime_rl.launcher.folder import is_used
from prime_rl.launcher.launch import announce, launch
from prime_rl.launcher.paired import run_pair
from prime_rl.launcher.resume import advice_after_stop, as_resumed
from prime_rl.models.local import is_hub_id
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import read_metrics

File = str | os.PathLike[str]
Reward = Callable[..., Any] | str | Mapping[str, Any]
OF_A_LAMBDA = {"function": "reward", "import_path": "custom", "agent": "agent"}  # its name, by the key that holds it


@dataclass(frozen=True)
class TrainedRun:
    path: Path  # the run's folder
    weights: Path  # the final model, or with LoRA the adapter
    metrics: list[dict[str, int | float]]  # a dict for each step


def train(
    model: File | Mapping[str, Any] | None = None,
    data: Iterable[Mapping[str, Any]] | File | Mapping[str, Any] | None = None,
    rewards: Sequence[Reward] | Reward | None = None,
    *,
    agent: Callable[..., Any] | str | None = None,
    config: File | Sequence[File] = (),
    **settings: Any,
) -> TrainedRun:
    """Train `model` with RL on the rows of `data`, as `rl` would, and return when the run has finished.

    `config` names TOML files to start from, and `settings` are a config's top-level keys. Wherever a config names a
    function or a dataset, the thing itself will do. An interrupt saves a checkpoint, and the same call goes on from it.
    """
    names = [config] if isinstance(config, str | os.PathLike) else config
    files = [layer for name in names for layer in file_layers(find_config(os.fspath(name)))]
    objects = _Objects()
    layers = [*named_after_file(files), *files, Layer("train()", objects.refer(settings))]
    if isinstance(model, str | os.PathLike):  # also in place of a file's random one
        layers.insert(-1, Layer("train()", {"model": {"name": os.fspath(model), "random": None}}))
    elif model is not None:
        layers.append(Layer("train()", {"model": objects.refer(model)}))
    given = {"data": data, "rewards": rewards, "agent": agent}
    if source := objects.refer({key: value for key, value in given.items() if value is not None}):
        # With data of its own it replaces the files' sources, and otherwise it edits their first.
        sources = [source] if data is not None else {"0": source}
        layers.append(Layer("train()", {"orchestrator": {"train": {"source": sources}}}))
    run = validate(RLConfig, layers)
    if objects.by_reference and (run.slurm or run.deployment.remote):
        raise UserError("A script's functions and rows can't reach another host. Put them in files, and name those.")
    folder = RunFolder(run.run_dir)
    try:
        with script.sharing(objects.by_reference), interruptible():
            _launch(run)
    except KeyboardInterrupt:
        log(f"Stopped. {advice_after_stop(run).replace('With --resume', 'With the same call')}")
        raise
    except UserError as error:
        raise UserError(scrub(str(error))) from None
    return TrainedRun(folder.path, folder.weights, read_metrics(folder.metrics))


def _launch(config: RLConfig) -> None:
    unasked = not (config.resume or config.clean or config.paired) and is_used(RunFolder(config.run_dir))
    config = as_resumed(config.model_copy(update={"resume": ResumeConfig()}) if unasked else config)

    def only_the_same_run(changes: Sequence[str]) -> None:
        if others := [change for change in changes if not change.startswith("Changed: max_steps ")]:
            raise UserError(
                f"{config.run_dir} holds another run. {' '.join(others)} Pass `resume=True` to go on with these "
                'changes, `clean=True` to delete that run, or `run={"name": ...}`.'
            )
        announce(changes)

    if config.paired:
        run_pair(config)
    elif launch(compile_spec(config), on_changes=only_the_same_run if unasked else announce):
        log(f"Finished. The run is in {config.run_dir}")


class _Objects:
    """Takes the functions and rows out of settings, and leaves references in their place."""

    def __init__(self) -> None:
        self.by_reference: dict[str, Any] = {}

    def refer(self, value: Any, key: str = "") -> Any:
        if key == "data":
            return self._table(value)
        if key == "dataset" and not isinstance(value, str | os.PathLike | None):
            return self._add("data", _rows(value))
        if key == "rewards":
            return [self._reward(each) for each in (value if isinstance(value, list | tuple) else [value])]
        if key in ("loss", "algo", "sampler") and callable(value):
            return {"type": "custom", "import_path": self._add(_name(value, key), value)}
        if key in OF_A_LAMBDA and callable(value):
            return self._add(_name(value, OF_A_LAMBDA[key]), value)
        if isinstance(value, Mapping) and key != "kwargs":
            return {name: self.refer(item, name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.refer(item) for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def _table(self, data: Any) -> Any:
        if isinstance(data, str | os.PathLike):
            name = os.fspath(data)
            on_hub = "/" in name and is_hub_id(name) and not Path(name).suffix[1:].isalpha()  # an id may end in v0.1
            return {"dataset" if on_hub or Path(name).expanduser().is_dir() else "path": name}
        return self.refer(data if type(data) is dict else {"dataset": data})

    def _reward(self, reward: Any) -> Any:
        """A built-in one goes by its name, so that it checks the whole table at the start."""
        table = dict(reward) if isinstance(reward, Mapping) else {"function": reward}
        function, keywords = table.get("function"), {}
        if isinstance(function, functools.partial) and not function.args:
            keywords, function = function.keywords, function.func
        if getattr(function, "__module__", "").startswith("prime_rl.rewards"):
            table |= {"function": _name(function, "reward"), "kwargs": keywords | table.get("kwargs", {})}
        return self.refer(table)

    def _add(self, name: str, value: Any) -> str:
        names = (f"{script.PREFIX}{name}{f'_{number}' if number > 1 else ''}" for number in count(1))
        return next(each for each in names if self.by_reference.setdefault(each, value) is value)


def _name(function: Any, of_a_lambda: str) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return name if name.isidentifier() else of_a_lambda


def _rows(data: Any) -> list[dict[str, Any]]:
    if isinstance(data, Mapping):  # a DatasetDict
        raise UserError(f"`data` has the splits {', '.join(data)}. Pass one of them.")
    if hasattr(data, "with_format"):  # a Dataset may be set to give tensors
        data = data.with_format(None)
    rows = data.to_dict("records") if hasattr(data, "iloc") else list(data)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise UserError(f"Each row of `data` must be a dict of columns, and row {number} is {row!r:.60}.")
    return list(map(dict, rows))
