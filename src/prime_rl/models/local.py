"""Getting the starting weights, and those of teachers, into local folders."""

import hashlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from safetensors import SafetensorError, safe_open

from prime_rl.configs.shared import ModelConfig, RandomModelConfig
from prime_rl.errors import UserError
from prime_rl.models.adapter_info import BASE_KEY, is_adapter
from prime_rl.models.folder import SMALL_FILES, fetch, read_settings, weight_files
from prime_rl.models.gpus import visible_gpus
from prime_rl.run.checkpoints import INFO_FILE
from prime_rl.run.folder import RunFolder
from prime_rl.transport.weights import ADAPTER_CONFIG_FILE, Chain, is_delta

HUB_FILES = [*SMALL_FILES, "*.safetensors"]


def cache_entry(kind: str, settings: Any) -> Path:
    """The place in the cache for whatever these settings make."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "prime_rl"
    directory = Path(os.environ.get("PRIME_RL_CACHE") or default).absolute() / kind
    directory.mkdir(parents=True, exist_ok=True)
    return directory / hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def local_model(config: ModelConfig, seed: int) -> Path:
    """The folder of the whole model. An adapter is merged into its base, and a delta made whole, once."""
    if config.random is not None:
        return _random_model(config.random, seed)
    if names_adapter(config):
        return _merged_model(config)
    if is_delta(folder := Path(config.name).expanduser()):
        return _whole_model(folder.resolve())
    if not is_hub_id(config.name):
        return _checked(folder)
    return _checked(_download(config.name, config.revision, *HUB_FILES, *["*.py"] * config.trust_remote_code))


def names_adapter(config: ModelConfig) -> bool:
    folder = Path(config.name).expanduser()
    return config.random is None and is_adapter(folder) and not (is_whole(folder) or (folder / INFO_FILE).exists())


def base_of(adapter: Path, config: ModelConfig) -> ModelConfig:
    """`config`, with the name of the model that the adapter was trained on."""
    name = (settings := read_settings(adapter / ADAPTER_CONFIG_FILE)).get(BASE_KEY)
    if not isinstance(name, str) or not (is_hub_id(name) or is_whole(Path(name).expanduser())):
        raise UserError(
            f"The base of the adapter {adapter} is not at {name}. `export-model` takes its new place as --base."
        )
    return config.model_copy(update={"name": name, "random": None, "revision": settings.get("revision")})


def model_at_hand(config: ModelConfig, seed: int) -> Path | None:
    """`local_model`, unless that would download it."""
    if names_adapter(config) and model_at_hand(base_of(Path(config.name).expanduser(), config), seed) is None:
        return None
    if has_only_config(config):
        return None
    return _cached(config) if config.random is None and is_hub_id(config.name) else local_model(config, seed)


def local_teacher(name: str, student: ModelConfig, revision: str | None = None) -> Path:
    try:
        return local_model(student.model_copy(update={"name": name, "random": None, "revision": revision}), seed=0)
    except UserError as error:
        raise UserError(str(error).replace("`model.name`", "`teacher.name`")) from error


def fastest_cpu_dtype() -> Literal["bfloat16", "float32"]:
    """Without instructions for it, bfloat16 is emulated and several times slower than float32."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return "bfloat16" if flags & {"avx512_bf16", "amx_bf16"} else "float32"


def resolve_dtype(config: ModelConfig, *, on_cpu: bool) -> Literal["bfloat16", "float32"]:
    if config.dtype != "auto":
        return config.dtype
    return fastest_cpu_dtype() if on_cpu else "bfloat16"


def is_hub_id(name: str) -> bool:
    """A name that is no folder here, and has the form of `name` or `owner/name`."""
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII) is not None and not Path(name).exists()


def parameter_count(directory: Path) -> int:
    count = 0
    for path in filter(Path.exists, weight_files(directory)):
        try:
            with safe_open(path, "numpy") as file:
                count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Delete it and fetch the model again.") from error
    return count


def _checked(path: Path) -> Path:
    if is_whole(path):
        return path.absolute()
    if (path / INFO_FILE).is_file():
        raise UserError(
            f"{path} is a checkpoint. `export-model` makes a model folder of it, and `evals RUN` scores it."
        )
    if RunFolder(path).marker.is_file():
        raise UserError(f"{path} is a run's folder. Set `model.name` to its final model, {RunFolder(path).weights}.")
    raise UserError(f"{path} is not a model folder with config.json and safetensors weights. Check `model.name`.")


def is_whole(directory: Path) -> bool:
    return all(path.is_file() for path in (directory / "config.json", *weight_files(directory)))


def config_folder(config: ModelConfig, seed: int) -> Path:
    """A folder with the model's config.json, for which no weights are downloaded or merged."""
    if names_adapter(config):
        return config_folder(base_of(Path(config.name).expanduser(), config), seed)
    if config.random is not None:
        return _random_model(config.random, seed)
    if is_hub_id(config.name):
        return _download(config.name, config.revision, "config.json")
    return Path(config.name).expanduser()


def has_only_config(config: ModelConfig) -> bool:
    folder = Path(config.name).expanduser()
    return config.random is None and (folder / "config.json").exists() and not any(folder.glob("*.safetensors*"))


@cache
def _download(name: str, revision: str | None, *patterns: str) -> Path:
    """The hub is asked once for its newest revision, so that all the arms of a pair get the same."""
    return fetch(name, list(patterns), revision)


def _cached(config: ModelConfig) -> Path | None:
    from huggingface_hub import try_to_load_from_cache  # slow to import

    with suppress(ValueError, OSError, UserError):  # a bad id or a damaged cache, which `fetch` explains or mends
        cached = try_to_load_from_cache(config.name, "tokenizer.json", revision=config.revision)
        if isinstance(cached, str) and is_whole(Path(cached).parent):
            return Path(cached).parent
    return None


def _random_model(config: RandomModelConfig, seed: int) -> Path:
    directory = cache_entry("models", [config.model_dump(exclude_none=True), seed])
    arguments = ["prime_rl.tiny_model", config.model_dump_json(), str(directory), str(seed)]
    return _made(directory, arguments, "Can't make the random model")


def _merged_model(config: ModelConfig) -> Path:
    """It is rounded to the run's precision as a server would round it, which keeps an adapter's small changes."""
    adapter, dtype = Path(config.name).expanduser().resolve(), resolve_dtype(config, on_cpu=not visible_gpus())
    base = local_model(base_of(adapter, config), seed=0)
    directory = cache_entry("merged", [_stamps(adapter) + _stamps(base), dtype])
    arguments = ["prime_rl.entrypoints.export_model", str(adapter), "--output-dir", str(directory), "--dtype", dtype]
    trust = ["--trust-remote-code"] * config.trust_remote_code
    return _made(directory, [*arguments, *trust], f"Can't merge the adapter {adapter}")


def _whole_model(delta: Path) -> Path:
    directory = cache_entry("whole", _stamps(delta))
    if not is_whole(directory):
        Chain.of(delta)  # it names what is missing
    return _made(directory, ["prime_rl.deltas", str(delta), str(directory)], f"Can't make the weights of {delta} whole")


def _stamps(folder: Path) -> list[tuple[str, int]]:
    return [(str(path), path.stat().st_mtime_ns) for path in sorted(folder.iterdir())]


def _made(directory: Path, arguments: list[str], failure: str) -> Path:
    """Have a module make the model, in a process of its own, so that the launcher never holds torch."""
    with FileLock(directory.with_suffix(".lock")):
        if not is_whole(directory):
            shutil.rmtree(directory, ignore_errors=True)
            made = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)
            if made.returncode:
                raise UserError(f"{failure}:\n{made.stderr[-2000:]}")
    return directory
