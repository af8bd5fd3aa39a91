"""The weights that an RL run starts from: its model, fine-tuned first if the config has a `[warm_start]`."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from prime_rl import script
from prime_rl.configs.commands import RunConfig, SFTConfig
from prime_rl.configs.sft import FineTuneConfig
from prime_rl.configs.spec import Spec, compile_spec
from prime_rl.files.atomic import link_folder
from prime_rl.launcher.console import log
from prime_rl.launcher.provenance import files_digest
from prime_rl.models.local import cache_entry, names_adapter
from prime_rl.run.folder import RunFolder

VERSION = 3  # part of the cache's key: raise it when the same settings come to give other weights


def warm_start(spec: Spec, model: Path, launch: Callable[[Spec], object]) -> Path:
    """Fine-tune all of the model's weights, unless the cache has the result or the spec asks for none."""
    if (config := spec.warm_start) is None:
        return model
    entry = _cache_entry(config, model)
    with FileLock(entry.with_suffix(".lock")):
        if RunFolder(entry).weights.exists():
            log(f"Warm start: cached in {entry}")
        else:
            log(f"Warm start: {config.max_steps} steps of fine-tuning, to be cached in {entry}")
            own = config.model.model_copy(update={"name": str(model)})
            place = {"output_dir": entry.parent, "run": RunConfig(name=entry.name), "model": own}
            launch(compile_spec(config.model_copy(update=place)))
    return RunFolder(entry).weights


def is_still_to_do(spec: Spec, model: Path) -> bool:
    return spec.warm_start is not None and not RunFolder(_cache_entry(spec.warm_start, model)).weights.exists()


def kept_if_needed(spec: Spec, weights: Path, folder: RunFolder) -> Path:
    """A run that goes on using weights from the cache keeps them: it may be cleared, and then give other bits."""
    if not ((spec.warm_start or names_adapter(spec.model)) and (spec.lora or spec.has_reference)):
        return weights
    if weights != folder.base:
        link_folder(weights, folder.base)
    return folder.base


def _cache_entry(config: SFTConfig, model: Path) -> Path:
    deciding = {*FineTuneConfig.model_fields, "seed", "seq_len"} - {"micro_batch_stretch", "offload_optimizer"}
    files = [(str(path), path.stat().st_mtime_ns) for path in sorted(model.iterdir()) if path.is_file()]
    origins = (config.data.rows or config.data.prompts, *config.data.held_out_by)
    paths = [origin.path.expanduser() for origin in origins if origin.path]
    datasets = [origin.dataset for origin in origins if origin.dataset]
    data = [files_digest([*paths, *(Path(name) for name in datasets if Path(name).is_dir())])]
    data += [ascii(script.resolve(name)) for name in datasets if script.is_reference(name)]
    settings = config.model_dump(mode="json", include=deciding)
    return cache_entry("warm_starts", [VERSION, settings, files, config.model.dtype, data])
