"""Bringing a run folder back to a checkpoint."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from prime_rl.configs.commands import ResumeConfig, RLConfig, SFTConfig
from prime_rl.configs.secrets import hide_secrets
from prime_rl.configs.shared import ACTIONS
from prime_rl.configs.spec import Spec
from prime_rl.errors import UserError
from prime_rl.files.atomic import PARTIAL_SUFFIX, link_folder, remove, set_aside
from prime_rl.files.records import read_record
from prime_rl.launcher.folder import is_used
from prime_rl.launcher.saved_run import is_sft, upgraded_settings, with_stored_defaults
from prime_rl.models.adapter_info import is_adapter
from prime_rl.run.checkpoints import CheckpointInfo, verify_checkpoint
from prime_rl.run.folder import RunFolder, step_entries, steps_in, stored_broadcasts
from prime_rl.run.reports import overdue_evals
from prime_rl.run.run import DEFAULTS_VERSION, RunInfo
from prime_rl.transport.weights import Chain, is_delta

# The stored weights would not fit, or would be another model's.
FIXED_KEYS = ("model.name", "model.random", "model.lora", "trainer.model.lora")

T = TypeVar("T", RLConfig, SFTConfig)
Change = tuple[str, Any, Any]  # a dotted key, its old value and its new


def as_resumed(config: T) -> T:
    """The config, with what follows from the run that its folder already holds."""
    folder = RunFolder(config.run_dir)
    try:
        info = read_record(folder.marker, RunInfo)
    except UserError:  # there is no run of ours, which `claim` deals with
        return config
    if is_requeued(info):
        config = _as_requeued(config, folder, info)
    if not config.resume or info.defaults_version == DEFAULTS_VERSION:
        return config
    actions = {action: getattr(config, action) for action in ACTIONS}
    return config.model_validate(with_stored_defaults(config.as_data(), folder) | actions)


def slurm_job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def is_requeued(info: RunInfo) -> bool:
    """Whether SLURM has started the job of the run's last launch again."""
    return bool(int(os.environ.get("SLURM_RESTART_COUNT", 0)) and info.slurm_job and info.slurm_job == slurm_job())


def _as_requeued(config: T, folder: RunFolder, info: RunInfo) -> T:
    """SLURM repeats the command, but what the user asked of its first start has been done."""
    ckpt = config.ckpt
    if ckpt and max(steps_in(folder.checkpoints), default=0) > info.launched_at_step:
        ckpt = ckpt.model_copy(update=dict.fromkeys(("skip_optimizer", "skip_scheduler", "skip_dataloader"), False))
    return config.model_copy(update={"clean": False, "resume": ResumeConfig(), "ckpt": ckpt})


def changes_since_launch(spec: Spec, folder: RunFolder) -> list[Change]:
    """The settings that differ from those of the run's last launch. One that can't work is refused."""
    if not folder.config.exists():
        return []
    before, has_weights = upgraded_settings(folder), bool(steps_in(folder.checkpoints))
    if is_sft(folder) != (spec.command == "sft") and is_used(folder):
        raise UserError(f"{folder.path} is a run of `{'sft' if is_sft(folder) else 'rl'}`. Choose another --run.name.")
    with suppress(ValidationError):  # a key that is newer than the run had its default there
        before = (SFTConfig if is_sft(folder) else RLConfig).model_validate(before).as_data()
    if (spec.lora or spec.has_reference) and has_weights:
        _require_same_start(before, spec.settings, "base" if spec.lora else "reference")
    changes = list(_differences(before, spec.settings))
    fixed = [change for change in changes if change[0].startswith(FIXED_KEYS)]
    if not folder.provenance.exists():  # or else a teacher is known by its weights, wherever they lie
        fixed += [change for change in changes if change[0].endswith("teacher.name")]
    if fixed and has_weights:
        change = describe_change(*fixed[0])
        raise UserError(f"Can't resume with another model: {change}. Change it back, or start a new run.")
    return changes


def changed_settings(spec: Spec, folder: RunFolder) -> list[str]:
    """A line for each of the `changes_since_launch`."""
    return [f"Changed: {describe_change(*change)}." for change in changes_since_launch(spec, folder)]


def _require_same_start(before: dict[str, Any], now: dict[str, Any], role: str) -> None:
    if differing := list(_differences(_starting_weights(before), _starting_weights(now))):
        change = describe_change(*differing[-1])  # `warm_start` sorts last; if it came or went, it explains the rest
        raise UserError(
            f"Can't resume with another {role}, which is the starting model: {change}. "
            "Change it back, or start a new run."
        )


def _starting_weights(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that decide them, besides `FIXED_KEYS`."""
    model, warm_start = settings.get("model", {}), dict(settings.get("warm_start", {}))
    seed = {"the starting seed": warm_start.pop("seed", settings.get("seed"))}
    if not warm_start:
        return seed if "random" in model else {}
    renderer = None if "renderer" in warm_start else settings.get("orchestrator", {}).get("renderer")
    dtype = None if "dtype" in warm_start else model.get("dtype")
    taken = {"seq_len": settings.get("seq_len"), "model.dtype": dtype, "orchestrator.renderer": renderer}
    return {"warm_start": warm_start, **seed, **taken}


def _differences(before: Any, now: Any, key: str = "") -> Iterator[Change]:
    if all(isinstance(side, list) and side and isinstance(side[0], dict) for side in (before, now)):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, dict) and isinstance(now, dict):
        for name in sorted(before.keys() | now.keys()):
            yield from _differences(before.get(name), now.get(name), f"{key}.{name}" if key else name)
    elif before != now:
        yield key, before, now


def describe_change(key: str, old: Any, new: Any) -> str:
    return f"{key} was {_shown(key, old)}, and is now {_shown(key, new)}"


def _shown(key: str, value: Any) -> str:
    return "unset" if value is None else "set" if isinstance(value, dict) else str(hide_secrets(value, key.split(".")))


def choose_checkpoint(spec: Spec, folder: RunFolder) -> CheckpointInfo | None:
    """The checkpoint to go on from, checked whole, or None if the run has to start again."""
    steps = steps_in(folder.checkpoints)
    wanted = spec.resume.step if spec.resume else None
    if wanted is not None and wanted not in steps:
        raise UserError(f"{folder.path} has no checkpoint of step {wanted}. It has: {steps or 'none'}.")
    if not steps:
        if folder.weights.exists() and read_record(folder.marker, RunInfo).finished_step:
            model = "set to what `export-model` makes of it" if is_adapter(folder.weights) else folder.weights
            raise UserError(
                f"{folder.path} has final weights and no checkpoint, so it can't go on. "
                f"Start a new run with --model.name {model} and another --run.name."
            )
        return None
    step = wanted or steps[-1]
    if step > spec.max_steps:
        raise UserError(f"The checkpoint is of step {step}, past max_steps = {spec.max_steps}. Raise max_steps.")
    try:
        return verify_checkpoint(folder.checkpoint(step))
    except UserError as error:
        earlier = [other for other in steps if other < step]
        hint = f" To go on from the one before, add --resume.step {earlier[-1]}." if earlier else ""
        raise UserError(f"{error}{hint}") from error


def evals_to_come(spec: Spec, folder: RunFolder) -> list[int]:
    """Those of `spec.eval_steps` that are still to be scored, and whose weights there are or will be."""
    due = [step for step in spec.eval_steps if step >= spec.start_step and not folder.report(step, "eval").exists()]
    return overdue_evals(folder, spec.evals, spec.start_step, spec.max_steps, spec.keep_broadcasts) + due


def lost_evals(spec: Spec, folder: RunFolder, step: int) -> list[int]:
    """Those that a stop cut short when the checkpoint was already ahead of them, and whose weights are gone."""
    recent = range(max(0, step - spec.keep_broadcasts), step)
    due = [each for each in recent if spec.evals and spec.evals.due(each, spec.max_steps)]
    redone = overdue_evals(folder, spec.evals, step, spec.max_steps, spec.keep_broadcasts)
    return [each for each in due if each not in redone and not folder.report(each, "eval").exists()]


def rewind(folder: RunFolder, step: int) -> list[Path]:
    """Forget what came after `step`. Later weights are set aside, not deleted: returns the folders that they went to.

    Earlier broadcasts stay, for the evals that they still owe.
    """
    asides = [set_aside(_later(folder.checkpoints, step)), _set_broadcasts_aside(folder, step)]
    for directory in (folder.batches, folder.reports, folder.transcripts):
        for path in _later(directory, step or -1):  # a run that starts again repeats the eval of step 0 too
            remove(path)
    remove(folder.broadcast(step))  # the trainer writes it anew from the checkpoint, maybe in another dtype
    signs = [sign(role) for role in ("orchestrator", "trainer") for sign in (folder.joined, folder.done)]
    partials = [*folder.path.glob(f".*{PARTIAL_SUFFIX}"), *folder.path.glob(f"*/.*{PARTIAL_SUFFIX}")]
    for path in (folder.stop_request, folder.no_deltas, folder.notices, folder.early_finish(step), *signs, *partials):
        remove(path)
    return [aside for aside in asides if aside]


def _set_broadcasts_aside(folder: RunFolder, step: int) -> Path | None:
    """Those after `step`, with links to the earlier ones that they are deltas from."""
    first = min((each for each in steps_in(folder.broadcasts) if each > step), default=step)
    needed: list[Path | None] = []
    with suppress(UserError):  # a chain that is broken already is no reason not to resume
        chain = Chain.of(folder.broadcast(first))
        needed = [chain.whole, *chain.deltas][:-1]
    if aside := set_aside(_later(folder.broadcasts, step)):
        for path in filter(None, needed):
            link_folder(path, aside / path.name)
    return aside


def _later(directory: Path, step: int) -> list[Path]:
    return [path for its_step, path in step_entries(directory) if its_step > step]


def advice_after_stop(config: RLConfig | SFTConfig) -> str:
    """What `--resume` would do, going by what the folder holds now."""
    folder = RunFolder(config.run_dir)
    replaced = "--clean" if config.clean else "--resume.step" if config.resume and config.resume.step else ""
    resume = f"--resume in place of {replaced}" if replaced else "--resume"
    if isinstance(config, RLConfig) and config.paired:
        return f"With {resume}, finished arms are kept, and the others go on from their checkpoints or start again."
    saved = max(steps_in(folder.checkpoints), default=0)
    advice = f"There is no checkpoint, so with {resume} the run starts again from step 1."
    if saved:
        advice = f"With {resume}, the run goes on after step {saved}."
    if (newest := max(stored_broadcasts(folder), default=0)) <= saved:
        return advice
    form = ", as a delta from the folders beside it" * is_delta(folder.broadcast(newest))
    return f"{advice} The weights of step {newest} are in {folder.broadcast(newest)}{form}."
