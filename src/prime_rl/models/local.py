"""Getting the starting weights, and those of teachers, into local folders."""

import hashlib
import json
import math
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from safetensors import SafetensorError, safe_open

from prime_rl.configs.shared import ModelConfig, RandomModelConfig
from prime_rl.errors import UserError
from prime_rl.models.adapter_info import is_adapter
from prime_rl.models.folder import SMALL_FILES, fetch, read_settings
from prime_rl.run.checkpoints import INFO_FILE
from prime_rl.run.folder import RunFolder

HUB_FILES = [*SMALL_FILES, "*.safetensors"]


def cache_entry(kind: str, settings: Any) -> Path:
    """The place in the cache for whatever these settings make."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "prime_rl"
    directory = Path(os.environ.get("PRIME_RL_CACHE") or default).absolute() / kind
    directory.mkdir(parents=True, exist_ok=True)
    return directory / hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def local_model(config: ModelConfig, seed: int) -> Path:
    if config.random is not None:
        return _random_model(config.random, seed)
    return _checked(_download(config) if is_hub_id(config.name) else Path(config.name).expanduser())


def model_at_hand(config: ModelConfig, seed: int) -> Path | None:
    """`local_model`, unless that would download it."""
    return _cached(config) if config.random is None and is_hub_id(config.name) else local_model(config, seed)


def local_teacher(name: str, student: ModelConfig) -> Path:
    try:
        return local_model(student.model_copy(update={"name": name, "random": None}), seed=0)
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
    for path in directory.glob("*.safetensors"):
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
    if is_adapter(path):
        raise UserError(f"{path} is a LoRA adapter. `export-model RUN` merges a run's adapter into a model folder.")
    if RunFolder(path).marker.is_file():
        raise UserError(f"{path} is a run's folder. Set `model.name` to its final model, {RunFolder(path).weights}.")
    raise UserError(f"{path} is not a model folder with config.json and safetensors weights. Check `model.name`.")


def is_whole(directory: Path) -> bool:
    index = directory / "model.safetensors.index.json"
    shards = read_settings(index).get("weight_map", {}).values() if index.exists() else ()
    return all((directory / name).is_file() for name in {"config.json", *(shards or ["model.safetensors"])})


def _download(config: ModelConfig) -> Path:
    if config.trust_remote_code:
        return fetch(config.name, [*HUB_FILES, "*.py"])
    return _cached(config) or fetch(config.name, HUB_FILES)


def _cached(config: ModelConfig) -> Path | None:
    from huggingface_hub import try_to_load_from_cache  # slow to import

    with suppress(ValueError, OSError, UserError):  # a bad id or a damaged cache, which `fetch` explains or mends
        cached = try_to_load_from_cache(config.name, "tokenizer.json")
        if isinstance(cached, str) and is_whole(Path(cached).parent):
            return Path(cached).parent
    return None


def _random_model(config: RandomModelConfig, seed: int) -> Path:
    directory = cache_entry("models", [config.model_dump(exclude_none=True), seed])
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():  # in a process of its own, so that the launcher never holds torch
            command = [sys.executable, "-m", "prime_rl.tiny_model", config.model_dump_json(), str(directory), str(seed)]
            made = subprocess.run(command, capture_output=True, text=True)
            if made.returncode:
                raise UserError(f"Can't make the random model:\n{made.stderr[-2000:]}")
    return directory
