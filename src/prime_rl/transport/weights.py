"""How the trainer hands over new weights.

A policy version is ready when its broadcast folder exists. With the filesystem, the folder holds `config.json` and
safetensors. With NCCL it holds only an `NcclBroadcast`, and the tensors follow once the server has
added `LISTENING_FILE`. Until then the trainer stays out of NCCL, where neither a signal nor a time limit reaches it.
Either way the folder holds the `WeightChecksums`, with which the server proves what it has loaded.

With LoRA the tensors are the adapter's, the config is PEFT's `ADAPTER_CONFIG_FILE`, which is there with NCCL too, and
the checksums are `AdapterChecksums`.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec

from prime_rl.files.records import Record

_NESTING = re.compile(r"^((language_)?model\.)+")
WEIGHTS_FILE = "model.safetensors"
NCCL_FILE = "nccl.json"
LISTENING_FILE = "listening"
CHECKSUMS_FILE = "checksums.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"


class TensorChecksum(msgspec.Struct, frozen=True):
    dtype: str
    value: int


class WeightChecksums(Record, frozen=True, kw_only=True):
    tensors: dict[str, TensorChecksum]


class AdapterChecksums(WeightChecksums, frozen=True, kw_only=True):
    """`tensors` are the adapter's. The rest says what they are to be merged into, and how."""

    base: dict[str, TensorChecksum]  # the frozen model as the trainer holds it, in the names of its own files
    scale: float
    transposed: bool

    def differences(self, other: "AdapterChecksums") -> list[str]:
        """In what the two adapters differ, whatever their bases."""
        settings = {"its scale": self.scale != other.scale, "fan_in_fan_out": self.transposed != other.transposed}
        names = sorted(self.tensors.keys() | other.tensors.keys())
        tensors = {name: self.tensors.get(name) != other.tensors.get(name) for name in names}
        return [name for name, differs in (settings | tensors).items() if differs]


class NcclBroadcast(Record, frozen=True, kw_only=True):
    init_info: dict[str, Any]  # vLLM's own descriptions of the group, and of the tensors to come
    update_info: dict[str, Any]


@dataclass(frozen=True)
class TensorStream:
    """Named tensors that are made as they are read, so that no one holds them all, and what is known of them before."""

    outline: Mapping[str, Any]  # in the same order, with their shapes and dtypes but no values
    checksums: WeightChecksums
    read: Callable[[], Iterator[tuple[str, Any]]]

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return self.read()


class WeightSender(Protocol):
    def __call__(
        self,
        destination: Path,
        tensors: Iterable[tuple[str, Any]],
        wait: Callable[[Path], bool],
        describe: Callable[[Path], None] | None = None,
    ) -> None:
        """Publish the broadcast folder `destination` and send these whole, named tensors. Called on rank 0.

        `wait` blocks until a file exists, or returns False because the run is stopping. `describe` writes an adapter's
        config and checksums into the folder. Without it, the tensors are a whole model, and may be a `TensorStream`.
        """


def name_matcher(known: Iterable[str]) -> Callable[[str], str]:
    """Finds a tensor's name among `known`, where either may lack the model's prefix, such as `transformer.`.

    Files and libraries also differ in where a multimodal model has its `language_model`.
    """
    names = set(known)
    prefixed = {name.partition(".")[2]: name for name in names}
    of_text = {_NESTING.sub("", name): name for name in names}

    def match(name: str) -> str:
        bare = name.partition(".")[2]
        if name in names:
            return name
        # The text's place comes first: a tower's layers may have the same names under another prefix.
        return of_text.get(_NESTING.sub("", name)) or (bare if bare in names else prefixed.get(name, name))

    return match
