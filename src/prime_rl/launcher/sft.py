"""Fine-tuning, as a run of its own or as the cached warm start of an RL run."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from prime_rl.configs.commands import RLConfig, SFTConfig, WarmStartConfig
from prime_rl.configs.monitors import MonitorsConfig, WandbConfig
from prime_rl.configs.reverse_text import ReverseTextDemonstrationsConfig
from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.errors import UserError
from prime_rl.files.atomic import publishing
from prime_rl.files.records import write_record
from prime_rl.launcher.children import Process
from prime_rl.launcher.inputs import has_tables, require_sft_inputs
from prime_rl.launcher.launch_record import Launch, launch_path, resolve_dtype
from prime_rl.launcher.models import cache_entry, is_whole
from prime_rl.launcher.plan import plan
from prime_rl.launcher.processes import part_process
from prime_rl.launcher.saying import say
from prime_rl.launcher.starting import go_back, start_run
from prime_rl.launcher.watching import run_check, watch, with_env_vars
from prime_rl.run.checkpoints import CheckpointInfo
from prime_rl.run.evals import overdue_evals
from prime_rl.run.folder import RunFolder, prune_steps
from prime_rl.run.reports import Part
from prime_rl.run.run import RunInfo

WARM_START_VERSION = 2  # part of the cache's key: raise it when the same settings come to give other weights


def run_sft(config: SFTConfig, beside: Sequence[Process] = ()) -> Path:
    """`start_sft`, which returns the folder of the weights."""
    start_sft(config, beside)
    return RunFolder(config.run_dir).weights


def start_sft(config: SFTConfig, beside: Sequence[Process] = ()) -> bool:
    """Whether it ran here and now. `beside` are checks to run meanwhile; if one fails, so does this."""
    require_sft_inputs(config)
    return start_run(config, partial(_launch, config, beside))


def _launch(
    config: SFTConfig, beside: Sequence[Process], folder: RunFolder, info: RunInfo, checkpoint: CheckpointInfo | None
) -> None:
    start_step, shared = checkpoint.step if checkpoint else 0, config.as_rl()
    eval_steps = _evals_to_come(config, folder, start_step)
    planned = plan(shared, folder, ("orchestrator", "trainer") if eval_steps else ("trainer",), start_step)
    go_back(config, folder, info, checkpoint)
    if eval_steps and has_tables(shared.orchestrator):
        run_check(shared, folder, part_process("rewards", folder))
    launch = Launch(
        model_dir=str(planned.model),
        dtype=resolve_dtype(config.model, on_cpu=planned.on_cpu),
        servers=planned.server_urls,
        vllm=planned.vllm,
        start_step=start_step,
        data_position=checkpoint.data_position if checkpoint else {},
        eval_steps=eval_steps,
    )
    write_record(launch_path(folder), launch)

    def parts(step: int) -> list[Part]:
        coming: dict[Part, bool] = {"trainer": step > start_step, "eval": step in eval_steps}
        return [part for part in coming if coming[part] or folder.report(step, part).exists()]

    watch(
        config, folder, info, planned.processes, phase="Fine-tuning", parts=parts, start_step=start_step, beside=beside
    )
    prune_steps(folder.broadcasts, config.max_steps)  # they were only for the evals


def _evals_to_come(config: SFTConfig, folder: RunFolder, start_step: int) -> list[int]:
    if config.eval is None:
        return []
    first = start_step + bool(start_step and folder.report(start_step, "eval").exists())
    due = [step for step in range(first, config.max_steps + 1) if config.eval.due(step, config.max_steps)]
    return overdue_evals(folder, config.eval, start_step, config.max_steps) + due


def starting_weights(
    config: RLConfig, folder: RunFolder, model: Path, beside: Sequence[Process] = (), *, resumed: bool
) -> Path:
    """`warm_start`, whose result a LoRA run keeps: the cache may be cleared, and a second one may give other bits."""
    if not config.keeps_base:
        return warm_start(config, model, say, beside)
    if not (resumed and is_whole(folder.base)):
        cached = warm_start(config, model, say, beside)
        with publishing(folder.base, durable=True) as scratch:
            shutil.copytree(cached, scratch, copy_function=_link_or_copy)
    return folder.base


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # they are on two file systems, or on one without hard links
        shutil.copy(source, destination)


def warm_start(config: RLConfig, model: Path, say: Callable[[str], None], beside: Sequence[Process] = ()) -> Path:
    """The weights that RL starts from: `model`, with all its weights fine-tuned first if the config asks for that."""
    if config.warm_start is None:
        return model
    settings = warm_start_settings(config, config.warm_start)
    files = [(str(path), path.stat().st_mtime_ns) for path in sorted(model.iterdir()) if path.is_file()]
    data = DemonstrationsConfig.model_validate(settings["data"])
    dtype = config.warm_start.dtype or config.model.dtype
    deciding = {name: value for name, value in settings.items() if name != "micro_batch_stretch"}  # same gradient
    key = [WARM_START_VERSION, deciding | _in_use(config.warm_start, data), files, dtype, _digests(data)]
    entry = cache_entry("warm_starts", key)
    with FileLock(entry.with_suffix(".lock")):
        if RunFolder(entry).weights.exists():
            say(f"Warm start: cached in {entry}")
            return RunFolder(entry).weights
        say(f"Warm start: {config.warm_start.max_steps} steps of fine-tuning, to be cached in {entry}")
        sft = SFTConfig(
            **settings,
            output_dir=entry.parent,
            run={"name": entry.name},
            clean=True,
            model=config.model.model_copy(update={"name": str(model), "random": None, "dtype": dtype}),
            deployment=config.deployment,
            env_vars=config.env_vars_of("trainer"),
            log=config.log,
            wait_timeout_s=config.wait_timeout_s,
            monitors=MonitorsConfig(wandb=WandbConfig(mode="disabled")),  # the RL run is the one W&B run
        )
        return run_sft(sft, [with_env_vars(check, config) for check in beside])


def warm_start_settings(config: RLConfig, own: WarmStartConfig) -> dict[str, Any]:
    """Its own settings, and those that it takes from the run."""
    renderer = (own.renderer or config.orchestrator.renderer).model_dump(mode="json")
    train, named = config.orchestrator.sources() if own.data.rows else ([], [])
    own = own.model_copy(update={"data": own.data.holding_out([source.data for source in (*train, *named)])})
    taken = {"seed": config.starting_seed, "seq_len": config.seq_len, "renderer": renderer}
    return own.model_dump(mode="json", exclude={"dtype"}) | taken


def _in_use(own: WarmStartConfig, data: DemonstrationsConfig) -> dict[str, Any]:
    """These tables without their newer keys, where unused, so that a new key leaves every cached warm start valid."""
    always = data.model_dump(mode="json", include={*ReverseTextDemonstrationsConfig.model_fields, "conversations"})
    optim = own.optim.model_dump(exclude_none=True, exclude={"type"} if own.optim.type == "adamw" else None)
    scheduler = own.scheduler.model_dump(exclude_none=True, exclude=None if own.scheduler.min_lr else {"min_lr"})
    return {
        "data": data.model_dump(mode="json", exclude_defaults=True) | always,
        "optim": optim,
        "scheduler": scheduler,
    }


def _digests(data: DemonstrationsConfig) -> list[str]:
    """Of the local files that the data comes from, so that an edit to one is a new warm start."""
    paths = []
    for origin in (data.rows or data.prompts, *data.held_out_by):
        paths += [origin.path.expanduser()] if origin.path else []
        paths += sorted(path for path in Path(origin.dataset).rglob("*") if path.is_file()) if origin.dataset else []
    digests = []
    for path in paths:
        try:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise UserError(f"Can't read {path}: {error.strerror}") from error
    return digests
