"""What lies beside an adapter's tensors, in a checkpoint, a broadcast or `weights/`: its settings, and its base."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from prime_rl.errors import UserError
from prime_rl.files.crc import file_checksum
from prime_rl.files.records import Record, read_record, write_record
from prime_rl.models.folder import read_settings
from prime_rl.transport.weights import ADAPTER_CONFIG_FILE

BASE_FILE = "base.json"
BASE_KEY = "base_model_name_or_path"
OUR_KEYS = {"r": "rank", "lora_alpha": "alpha", "target_modules": "target_modules"}  # by PEFT's names


class BaseFiles(Record, frozen=True, kw_only=True):
    checksums: dict[str, int]  # CRC-32 of each of the base's weight files, by its name

    @classmethod
    def of(cls, model: Path) -> Self:
        return cls(checksums={path.name: file_checksum(path) for path in sorted(model.glob("*.safetensors"))})


@dataclass(frozen=True)
class AdapterInfo:
    settings: dict[str, Any]  # the arguments of PEFT's `LoraConfig`
    base: BaseFiles

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(read_settings(folder / ADAPTER_CONFIG_FILE), read_record(folder / BASE_FILE, BaseFiles))

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / ADAPTER_CONFIG_FILE).write_text(json.dumps(self.settings, indent=2) + "\n")
        write_record(folder / BASE_FILE, self.base)

    def require_base(self, found: BaseFiles, name: str | Path) -> None:
        """`found` are those of the model `name`."""
        if odd := sorted(self.base.checksums.items() ^ found.checksums.items()):
            raise UserError(
                f"{name} is not the base that the adapter was trained on: {odd[0][0]} differs. "
                f"The base was at {self.settings[BASE_KEY]}."
            )


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG_FILE).is_file()


def require_same_adapter(checkpoint: Path, now: AdapterInfo | None) -> None:
    """Its tensors might fit another base or scale, and would then load without a word."""
    if is_adapter(checkpoint) != (now is not None):
        was, remedy = ("without", "Remove") if now else ("with", "Restore")
        raise UserError(f"The checkpoint {checkpoint} was trained {was} LoRA. {remedy} `trainer.model.lora`.")
    if now is None:
        return
    stored = AdapterInfo.read(checkpoint)
    stored.require_base(now.base, now.settings[BASE_KEY])
    for theirs, ours in OUR_KEYS.items():
        if stored.settings[theirs] != now.settings[theirs]:
            raise UserError(
                f"The checkpoint {checkpoint} has another `lora.{ours}`: see `{theirs}` in its {ADAPTER_CONFIG_FILE}."
            )
