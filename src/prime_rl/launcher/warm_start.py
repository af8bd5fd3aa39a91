"""The weights that an RL run starts from: its model, fine-tuned first if the config has a `[warm_start]`."""

import os
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from prime_rl.configs.commands import RLConfig, SFTConfig
from prime_rl.configs.monitors import MonitorsConfig, WandbConfig
from prime_rl.configs.sft import FineTuneConfig
from prime_rl.files.atomic import publishing
from prime_rl.launcher.models import cache_entry, is_whole
from prime_rl.launcher.provenance import files_digest
from prime_rl.launcher.saying import say
from prime_rl.launcher.sft import run_sft
from prime_rl.run.folder import RunFolder

VERSION = 3  # part of the cache's key: raise it when the same settings come to give other weights


def starting_weights(config: RLConfig, folder: RunFolder, model: Path, earlier: Path | None = None) -> Path:
    """`earlier` are those of the launch that is being resumed, if they are still there.

    A run that goes on using its warm start keeps it: the cache may be cleared, and a second one may give other bits.
    """
    if config.warm_start is None:
        return model
    weights = earlier or warm_start(config, model)
    if not config.keeps_base:
        return weights
    if not (earlier and is_whole(folder.base)):
        with publishing(folder.base, durable=True) as scratch:
            shutil.copytree(weights, scratch, copy_function=_link_or_copy)
    return folder.base


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # they are on two file systems, or on one without hard links
        shutil.copy(source, destination)


def warm_start(config: RLConfig, model: Path) -> Path:
    """Fine-tune all of the model's weights, unless the cache has the result or the config asks for none."""
    if config.warm_start is None:
        return model
    entry = _cache_entry(config, model)
    with FileLock(entry.with_suffix(".lock")):
        if RunFolder(entry).weights.exists():
            say(f"Warm start: cached in {entry}")
        else:
            say(f"Warm start: {config.warm_start.max_steps} steps of fine-tuning, to be cached in {entry}")
            run_sft(fine_tuning_of(config, model, entry))
    return RunFolder(entry).weights


def is_still_to_do(config: RLConfig, model: Path) -> bool:
    return config.warm_start is not None and not RunFolder(_cache_entry(config, model)).weights.exists()


def fine_tuning_of(config: RLConfig, model: Path = Path(), folder: Path = Path("warm_start")) -> SFTConfig:
    """The warm start as a run of `sft`, which leaves out the prompts that the RL run holds out."""
    own = config.warm_start
    assert own is not None
    train, named = config.orchestrator.sources() if own.data.rows else ([], [])
    settings: dict[str, Any] = {key: getattr(own, key) for key in FineTuneConfig.model_fields} | {
        "data": own.data.holding_out([source.data for source in (*train, *named)]),
        "renderer": own.renderer or config.orchestrator.renderer,
    }
    dtype = own.dtype or config.model.dtype
    return SFTConfig(
        **settings,
        seed=config.starting_seed,
        seq_len=config.seq_len,
        output_dir=folder.parent,
        run={"name": folder.name},
        clean=True,
        ckpt=None,
        model={"name": str(model), "dtype": dtype, "trust_remote_code": config.model.trust_remote_code},
        deployment=config.deployment,
        env_vars=config.env_vars_of("trainer"),
        log=config.log,
        wait_timeout_s=config.wait_timeout_s,
        monitors=MonitorsConfig(wandb=WandbConfig(mode="disabled")),  # the RL run is the one W&B run
    )


def data_digest(config: RLConfig) -> str:
    """Of the local files that its data comes from."""
    data = fine_tuning_of(config).data
    origins = (data.rows or data.prompts, *data.held_out_by)
    paths = [origin.path.expanduser() for origin in origins if origin.path]
    return files_digest([*paths, *(Path(o.dataset) for o in origins if o.dataset and Path(o.dataset).is_dir())])


def _cache_entry(config: RLConfig, model: Path) -> Path:
    tuning, deciding = fine_tuning_of(config), {*FineTuneConfig.model_fields, "seed", "seq_len"}
    settings = tuning.model_dump(mode="json", include=deciding - {"micro_batch_stretch"})  # it gives the same gradient
    files = [(str(path), path.stat().st_mtime_ns) for path in sorted(model.iterdir()) if path.is_file()]
    return cache_entry("warm_starts", [VERSION, settings, files, tuning.model.dtype, data_digest(config)])
