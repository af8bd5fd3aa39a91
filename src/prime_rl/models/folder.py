"""The small files of a model folder: everything but the weights."""

import json
import re
import shutil
from functools import partialmethod
from pathlib import Path
from typing import Any

from prime_rl.errors import UserError

ORIGIN_FILE = "origin.json"
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
# Architectures differ in what they call the number of positions.
POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def model_folder(name: str | Path) -> Path:
    """A local folder as it is. For a hub id, its folder in the hub's cache, with the small files fetched."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if str(name).startswith(("/", ".", "~")):
        raise UserError(f"{folder} is not a model folder. Check `model.name`.")
    return fetch(str(name), SMALL_FILES)


def fetch(hub_id: str, patterns: list[str], revision: str | None = None) -> Path:
    """The model's folder in the hub's cache, with the files that match. Without the hub, it is the one last fetched."""
    from huggingface_hub import hf_hub_download, snapshot_download  # slow to import
    from huggingface_hub.utils.tqdm import tqdm

    class SlowOnly(tqdm):
        """Files that are cached show no bar."""

        __init__ = partialmethod(tqdm.__init__, delay=1)  # type: ignore[assignment]

    try:
        # The commit is the one that files are served from. A mirror's index may name another, which it can't list.
        commit = Path(hf_hub_download(hub_id, "config.json", revision=revision)).parent.name
        left_out = ["*/*", "consolidated*"]  # Mistral's repositories hold the weights twice
        return Path(
            snapshot_download(
                hub_id, revision=commit, allow_patterns=patterns, ignore_patterns=left_out, tqdm_class=SlowOnly
            )
        )
    except Exception as error:  # the hub client raises its own errors, its HTTP library's and the system's
        cause = " ".join(str(error).split()) or type(error).__name__
        raise UserError(
            f"Can't fetch the model {hub_id} ({cause:.600}). Check `model.name`, your network and `hf auth login`."
        ) from error


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers and vLLM load, whether or not they are there."""
    names = read_settings(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    return [folder / name for name in sorted({*names} or {"model.safetensors"})]


def read_settings(path: Path) -> dict[str, Any]:
    """One of the folder's JSON files. A file that isn't there says nothing."""
    try:
        settings = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read {path}: {error}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold one JSON object.")
    return settings


def text_config(folder: Path) -> dict[str, Any]:
    """config.json, as far as it is about the language model. A model that also takes images nests that part."""
    config = read_settings(folder / "config.json")
    return config | (config.get("text_config") or {})


def is_multimodal(folder: Path) -> bool:
    return bool(read_settings(folder / "config.json").get("text_config"))


def is_of_tower(name: str) -> bool:
    """Whether a multimodal model's tensor is for images or sound."""
    return (
        re.match(r"(model\.)?(?!model\.|language_model\.)\w*(vis(ion|ual)|audio|image|modal|tower)", name) is not None
    )


def has_experts(folder: Path) -> bool:
    """Whether config.json is that of a mixture of experts."""
    config = text_config(folder)
    config |= config.get("ffn_config") or {}
    return any(config.get(key) not in (None, 0, 1) for key in EXPERT_KEYS)


def require_unquantised(folder: Path) -> None:
    if settings := text_config(folder).get("quantization_config"):
        raise UserError(
            f"{origin(folder) or folder} is quantised ({settings.get('quant_method', 'in an unknown way')}), and "
            "can't be trained. Use the model's release in bfloat16, with LoRA if memory is short."
        )


def revision_of(folder: Path) -> str | None:
    """The hub's commit, if this is a folder in its cache."""
    return folder.name if folder.parent.name == "snapshots" else None


def origin(folder: Path) -> str | None:
    """The hub id of the model that this folder holds, or that its weights were trained from."""
    if recorded := read_settings(folder / ORIGIN_FILE).get("model"):
        return recorded
    snapshots = folder.resolve().parent  # the hub's cache has models--OWNER--NAME/snapshots/COMMIT
    kind, _, name = snapshots.parent.name.partition("--")
    return name.replace("--", "/") if (kind, snapshots.name) == ("models", "snapshots") else None


def record_origin(source: Path, destination: Path) -> None:
    if name := origin(source):
        (destination / ORIGIN_FILE).write_text(json.dumps({"version": 1, "model": name}) + "\n")


def max_positions(folder: Path) -> int | None:
    """The longest sequence that the model takes, or None if config.json sets no limit."""
    config = text_config(folder)
    limits = [config[key] for key in POSITION_KEYS if isinstance(config.get(key), int) and config[key] > 0]
    if not limits:
        return None
    limit = max(min(limits), config.get("model_max_length") or 0)
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    by_layer_type = [part for part in rope.values() if isinstance(part, dict)]
    if str(config.get("model_type")).startswith("gemma3"):  # its limit is the stretched one already
        return limit
    return max(_stretched(limit, part) for part in by_layer_type or [rope])


def _stretched(limit: int, rope: dict[str, Any]) -> int:
    kind, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor") or 1
    if kind in ("linear", "dynamic"):
        return int(limit * factor)
    if kind == "yarn":  # it is often added by hand, to a config whose limit is left as it was
        return max(limit, int((rope.get("original_max_position_embeddings") or limit) * factor))
    return limit


def require_positions(folder: str | Path, seq_len: int) -> None:
    limit = max_positions(model_folder(folder))
    if limit is not None and seq_len > limit:
        raise UserError(
            f"`seq_len` is {seq_len}, and the model has {limit} positions. Set `seq_len` to {limit} or less."
        )


def apply_umask(folder: Path) -> None:
    """safetensors lets only the owner read its files, so give them the permissions of the model's config."""
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", weights)
