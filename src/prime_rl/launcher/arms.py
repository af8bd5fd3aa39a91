"""The runs of a pair: the config of each, and how it stands to what the pair's folder already holds."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.grid import as_tables
from prime_rl.configs.layers import Layer
from prime_rl.configs.loading import validate
from prime_rl.configs.paired import PairedConfig, PlannedArm
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError
from prime_rl.files.records import read_record
from prime_rl.launcher.inputs import require_inputs
from prime_rl.launcher.provenance import edits_since_launch
from prime_rl.launcher.resume import as_resumed, changes_since_launch, describe_change
from prime_rl.launcher.saved_run import stored_config
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.provenance import Inputs
from prime_rl.run.run import RunInfo

# Keys and tables that say which repeat a run is, where it runs and what it keeps. None changes what it learns.
FREE_TO_CHANGE = (
    *("seed", "run", "output_dir", "monitors", "log", "ckpt", "wait_timeout_s", "stop_timeout_s"),
    *("deployment", "weight_broadcast", "inference.host", "inference.port", "inference.kv_cache_bytes"),
    *("orchestrator.client", "orchestrator.transcripts", "orchestrator.concurrency.env_workers"),
    *("trainer.micro_batch_tokens", "trainer.micro_batch_stretch"),
    *("trainer.keep_batches", "trainer.activation_checkpointing"),
)
MAX_NAMES_SHOWN = 4


def arm_configs(config: RLConfig, paired: PairedConfig, group: str) -> Iterator[tuple[str, RLConfig]]:
    """Seed by seed, so that a slow hour on the machine falls on all arms and a cut-short pair still compares."""
    arms = paired.planned_arms()
    for seed in paired.seeds or [config.seed]:
        for arm in arms:
            name = _run_name(config.run_dir, arm.name, seed, is_only_seed=len(paired.seeds) < 2)
            wandb = {
                "group": group,
                "name": f"{config.monitors.wandb.with_environment().name or config.run.name}-{name}",
            }
            place = {"seed": seed, "run": {"name": name}, "resume": {}, "monitors": {"wandb": wandb}}
            yield arm.name, arm_config(config, arm, place)


def arm_config(config: RLConfig, arm: PlannedArm, place: dict[str, Any]) -> RLConfig:
    base: dict[str, Any] = {**config.as_data(), "output_dir": os.fspath(config.run_dir)}
    del base["paired"]
    if config.warm_start is not None:
        base["warm_start"].setdefault("seed", config.seed)  # all arms and seeds start from the same weights
    # The arm and its point are one layer, so that a `type` in one can't quietly drop a key of the other.
    # The point comes again only to be named for its own mistakes.
    own = Layer(f"paired.arms.{arm.named_arm}", arm.overrides), Layer("paired.grid", as_tables(arm.point))
    return validate(RLConfig, [Layer("the base", base), *own, Layer("the pair", place)])


def _run_name(pair: Path, arm: str, seed: int, *, is_only_seed: bool) -> str:
    """A pair of one seed leaves it out of the names. A run keeps its folder when seeds are added or taken away."""
    numbered, plain = f"{arm}-seed{seed}", RunFolder(pair / arm)
    if (pair / numbered).exists():
        return numbered
    if plain.config.exists():
        return arm if stored_config(plain).seed == seed else numbered
    return arm if is_only_seed else numbered


def require_valid_arms(config: RLConfig, paired: PairedConfig) -> None:
    """Names the mistakes of all arms at once, and each mistake once."""
    mistakes = defaultdict(list)
    for arm in paired.planned_arms():
        try:
            require_inputs(compile_spec(arm_config(config, arm, {"dry_run": config.dry_run})))
        except UserError as error:
            mistakes[str(error)].append(arm.name)
    if mistakes:
        raise UserError(by_cause(mistakes))


def by_cause(names: Mapping[str, Sequence[str]]) -> str:
    """A line for each cause, after the arms or runs that have it."""

    def some(all_names: Sequence[str]) -> str:
        more = len(all_names[MAX_NAMES_SHOWN:])
        return "; ".join(all_names[:MAX_NAMES_SHOWN]) + (f" and {more} more" if more else "")

    return "\n".join(f"In {some(its_names)}: {cause}" for cause, its_names in names.items())


def is_finished(config: RLConfig) -> bool:
    marker = RunFolder(config.run_dir).marker
    info = read_record(marker, RunInfo) if marker.exists() else None
    return info is not None and (info.finished_step == config.max_steps or info.early_finish is not None)


def resume_warnings(runs: Iterable[tuple[str, RLConfig]], inputs: Mapping[str, Inputs]) -> list[str]:
    """List the runs that have learnt under other settings, data or code. Only another model is refused."""
    changed = defaultdict(list)
    for arm, run in runs:
        folder = RunFolder(run.run_dir)
        if not folder.config.exists() or not (is_finished(run) or steps_in(folder.checkpoints)):
            continue  # with nothing to go on from, it starts again under the new settings
        for edit in edits_since_launch(inputs[arm], folder) if arm in inputs else ():
            changed[edit.removeprefix("Changed: ")].append(run.run.name)
        for key, old, new in changes_since_launch(compile_spec(as_resumed(run)), folder):  # before any other run starts
            if any(f"{key}.".startswith(f"{free}.") for free in FREE_TO_CHANGE):
                continue
            change = describe_change(key, old, new)
            if key != "max_steps":
                changed[f"{change}. The steps that are done keep the old value."].append(run.run.name)
            elif run.trainer.scheduler.type != "constant":
                changed[f"{change}, so the learning rates will differ from a new run's."].append(run.run.name)
    advice = ["To have those runs done again under the new settings, delete their folders."] if changed else []
    return [*(f"Warning: {line}" for line in by_cause(changed).splitlines()), *advice]
