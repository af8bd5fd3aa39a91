"""The settings and weights that a run has saved. Nothing here writes to its folder, so the run may still be going."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prime_rl.configs.commands import RLConfig, SFTConfig
from prime_rl.configs.layers import Layer
from prime_rl.configs.loading import validate
from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.spec import Spec
from prime_rl.configs.tree import expand, find, value_at
from prime_rl.errors import UserError
from prime_rl.files.records import read_record
from prime_rl.models.adapter_info import is_adapter
from prime_rl.models.folder import origin, revision_of
from prime_rl.models.local import is_whole, local_model
from prime_rl.run.folder import RunFolder, inner_runs, steps_in, stored_settings
from prime_rl.run.run import LaunchInfo, RunInfo
from prime_rl.run.settings import LATER_TERMS, is_of_sft, without_later_terms

# Each had a value by default, which the run has saved, and is now unset.
NOW_UNSET = (
    *expand("{orchestrator.train,orchestrator.eval,eval}.sampling.max_completion_tokens"),
    "trainer.enable_router_replay",
    "monitors.wandb.project",
)
NOW_PLANNED = expand("{trainer.,warm_start.,}{micro_batch_tokens,micro_batch_stretch,activation_checkpointing}")
# The columns that reach a prompt today, and did not then.
_OF_ANY_ROWS = ["system_prompt", "functions", "chat_template_kwargs", "input", "context", "history"]
IGNORED_COLUMNS = {
    "{orchestrator.train,orchestrator.eval,eval}.source.N.data": ["system", "tools", *_OF_ANY_ROWS],
    "{data,val.data,warm_start.data}": _OF_ANY_ROWS,
}
ORIGINS = ("path", "dataset", "conversations", "name")


def defaults_version(folder: RunFolder) -> int:
    return read_record(folder.marker, RunInfo).defaults_version


def upgraded_settings(folder: RunFolder) -> dict[str, Any]:
    """Its resolved config, with the keys that keep it as it was. A later run has saved them all itself."""
    settings = without_later_terms(stored_settings(folder), defaults_version(folder))
    for pattern, columns in IGNORED_COLUMNS.items():
        for _, table in (found for each in expand(pattern) for found in find(settings, each)):
            if isinstance(table, dict) and table.keys() & ORIGINS:
                table.setdefault("ignore_columns", columns)
    if isinstance(paired := settings.get("paired"), dict):
        paired.setdefault("plain_names", True)  # so that its arms keep their folders
    return settings


def with_stored_defaults(settings: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """Where `settings` has today's default for one of those keys, give it the run's own value."""
    stored = upgraded_settings(folder)
    keys = [*LATER_TERMS, *(NOW_PLANNED if defaults_version(folder) < 4 else ())]
    if defaults_version(folder) == 1:
        columns = (f"{each}.ignore_columns" for pattern in IGNORED_COLUMNS for each in expand(pattern))
        keys += [*NOW_UNSET, *columns, "paired.plain_names"]
    for key, value in (found for each in keys for found in find(stored, each)):
        table = value_at(settings, key[:-1])
        if table is not None and table.get(key[-1]) in (None, [], False if key[-1] == "plain_names" else None):
            table[key[-1]] = value
    return settings


@dataclass(frozen=True)
class SavedRun:
    folder: RunFolder
    config: RLConfig | SFTConfig
    steps: list[int]  # of its checkpoints, ascending; there is at least one, unless it is from `open_final_adapter`

    @property
    def renderer(self) -> RendererConfig:
        return self.config.renderer if isinstance(self.config, SFTConfig) else self.config.orchestrator.renderer

    def require(self, steps: Sequence[int]) -> None:
        if missing := [step for step in steps if step not in self.steps]:
            raise UserError(
                f"{self.folder.path} has no checkpoint of step {listed(missing)}. "
                f"It has: {listed(self.steps) or 'none'}. To keep more of them, train with --ckpt.interval N."
            )

    def base_model(self) -> Path:
        """A model folder that the checkpoints fit. They hold only tensors, so it gives the config and the tokenizer."""
        if is_whole(self.folder.weights):
            return self.folder.weights
        try:
            return starting_model_of(self.folder) or local_model(self.config.model, self.config.starting_seed)
        except UserError as error:
            if any(map(is_adapter, (self.folder.weights, *map(self.folder.checkpoint, self.steps)))):
                raise UserError(
                    f"The adapter's base is gone. `export-model` takes its new place as --base. {error}"
                ) from error
            raise


def starting_model_of(folder: RunFolder) -> Path | None:
    """The weights before step 1, warm start included, if they are still where the run found them."""
    if is_whole(folder.base):
        return folder.base
    if not folder.launch.exists():
        return None
    path = Path(read_record(folder.launch, LaunchInfo).model_dir)
    return path if is_whole(path) else None


def with_stored_revisions(spec: Spec, folder: RunFolder) -> Spec:
    """Have it fetch the models that the run began with, however far the hub has moved on."""
    if not folder.launch.exists():
        return spec
    info = read_record(folder.launch, LaunchInfo)
    start = Path(info.model_dir)  # which is all that an earlier release recorded
    revisions = (
        ({origin(start) or "": commit} if (commit := revision_of(start)) else {}) | info.revisions | spec.revisions
    )
    model = spec.model.model_copy(update={"revision": spec.model.revision or revisions.get(spec.model.name)})
    return spec.replace(model=model, revisions=revisions)


def open_run(path: Path) -> SavedRun:
    folder = require_run(path)
    if not (steps := steps_in(folder.checkpoints)):
        advice = "Checkpoints come at the last step, unless `ckpt = false`, and every N with --ckpt.interval N."
        if is_adapter(folder.weights):
            advice = "`export-model` merges its final adapter into a model, which `evals` takes as --model.name."
        elif folder.weights.exists():
            advice = (
                f"Its final model is {folder.weights}, which loads as it is, and which `evals` takes as --model.name."
            )
        elif arms := [arm.path.name for arm in inner_runs(folder)]:
            advice = f"Name one of the runs in it: {', '.join(arms)}."
        raise UserError(f"{folder.path} has no checkpoints. {advice}")
    return SavedRun(folder, stored_config(folder), steps)


def open_final_adapter(path: Path) -> SavedRun | None:
    """A LoRA run whose only adapter is in `weights/`: one without checkpoints."""
    folder = require_run(path)
    if steps_in(folder.checkpoints) or not is_adapter(folder.weights):
        return None
    return SavedRun(folder, stored_config(folder), [])


def stored_config(folder: RunFolder) -> RLConfig | SFTConfig:
    """A key that is newer than the run has its default."""
    if not folder.config.is_file():
        raise UserError(f"{folder.config} is missing, and only it says which model the run trained.")
    layers = [Layer(str(folder.config), upgraded_settings(folder))]
    return validate(SFTConfig, layers) if is_sft(folder) else validate(RLConfig, layers)


def is_sft(folder: RunFolder) -> bool:
    """Whether its config is one of `sft`. If that can't be read, loading it will say why."""
    try:
        return is_of_sft(stored_settings(folder))
    except UserError:
        return False


def require_run(path: Path) -> RunFolder:
    folder = RunFolder(path.expanduser().resolve())
    if not folder.path.exists():
        raise UserError(f"{path} does not exist.")
    if not folder.marker.is_file():
        above = [parent for parent in folder.path.parents[:2] if RunFolder(parent).marker.is_file()]
        hint = f" It lies in the run {above[0]}." if above else ""
        raise UserError(f"{path} is not a run's folder: it has no {folder.marker.name}.{hint}")
    return folder


def listed(steps: Sequence[int]) -> str:
    return ", ".join(map(str, steps))
