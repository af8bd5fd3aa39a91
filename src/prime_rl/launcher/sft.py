"""Fine-tuning, as a run of its own or as the cached warm start of an RL run."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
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
from prime_rl.launcher.claim import claim, save_config
from prime_rl.launcher.inputs import require_sft_inputs
from prime_rl.launcher.launch_record import Launch, launch_path, resolve_dtype
from prime_rl.launcher.machine import core_count, require_memory, visible_gpus
from prime_rl.launcher.models import cache_entry, is_whole, local_model, parameter_count
from prime_rl.launcher.placement import place
from prime_rl.launcher.processes import trainer_grace_s, trainer_process
from prime_rl.launcher.saying import say
from prime_rl.launcher.watching import watch
from prime_rl.models.folder import require_positions
from prime_rl.run.folder import RunFolder

WARM_START_VERSION = 2  # part of the cache's key: raise it when the same settings come to give other weights


def run_sft(config: SFTConfig, beside: Sequence[Process] = ()) -> Path:
    """Returns the folder of the weights. `beside` are checks to run meanwhile; if one fails, so does this."""
    require_sft_inputs(config)
    with claim(config) as (folder, info):
        save_config(config, folder)
        if config.dry_run:
            return folder.weights
        gpus = place(config.deployment, visible_gpus(), num_servers=0, trains=True).train_gpus
        model = local_model(config.model, config.seed)
        require_positions(model, config.seq_len)
        parameters = parameter_count(model)
        launch = Launch(model_dir=str(model), dtype=resolve_dtype(config.model, on_cpu=not gpus))
        require_memory(trained=0 if gpus else parameters, lora_dtype=launch.dtype if config.model.lora else None)
        write_record(launch_path(folder), launch)
        grace_s = trainer_grace_s(config.stop_timeout_s, parameters)
        trainer = trainer_process("sft", folder, config.deployment, gpus, core_count(), grace_s=grace_s)
        watch(
            config,
            folder,
            info,
            [trainer, *beside],
            phase="Fine-tuning",
            parts=lambda step: ["trainer"] if step else [],
        )
        return folder.weights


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
    key = [WARM_START_VERSION, deciding | {"data": _in_use(data)}, files, dtype, _digests(data)]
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
        return run_sft(sft, beside)


def warm_start_settings(config: RLConfig, own: WarmStartConfig) -> dict[str, Any]:
    """Its own settings, and those that it takes from the run."""
    renderer = (own.renderer or config.orchestrator.renderer).model_dump(mode="json")
    if own.data.rows:
        train, named = config.orchestrator.sources()
        tables = [*own.data.held_out_by, *(source.data for source in (*train, *named) if source.data)]
        own = own.model_copy(update={"data": own.data.model_copy(update={"held_out_by": tables})})
    taken = {"seed": config.starting_seed, "seq_len": config.seq_len, "renderer": renderer}
    return own.model_dump(mode="json", exclude={"dtype"}) | taken


def _in_use(data: DemonstrationsConfig) -> dict[str, Any]:
    """Without the keys of a user's rows that are unset, so that a new one leaves every cached warm start valid."""
    always = data.model_dump(mode="json", include={*ReverseTextDemonstrationsConfig.model_fields, "conversations"})
    return data.model_dump(mode="json", exclude_defaults=True) | always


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
