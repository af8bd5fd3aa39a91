"""How the trainer hands over new weights.

A policy version is ready when its broadcast folder exists. With the filesystem, the folder holds `config.json` and
safetensors. With NCCL it holds only an `NcclBroadcast`, and the tensors follow once the server has
added `LISTENING_FILE`. Until then the trainer stays out of NCCL, where neither a signal nor a time limit reaches it.
Either way the folder holds the `WeightChecksums`, with which the server proves what it has loaded.

In place of the tensors, a folder may hold a delta from a sibling, which may be a delta too: see `Chain`.

With LoRA the tensors are the adapter's, the config is PEFT's `ADAPTER_CONFIG_FILE`, which is there with NCCL too, and
the checksums are `AdapterChecksums`.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import msgspec

from prime_rl.errors import UserError
from prime_rl.files.crc import file_checksum
from prime_rl.files.records import Record, read_record

_NESTING = re.compile(r"^((language_)?model\.)+")
WEIGHTS_FILE = "model.safetensors"
NCCL_FILE = "nccl.json"
LISTENING_FILE = "listening"
CHECKSUMS_FILE = "checksums.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
DELTA_FILE = "delta.safetensors"
DELTA_INFO_FILE = "delta.json"
# A chain is bounded, since it stays on the disk and a server that starts again reads all of it.
MAX_CHAIN_SIZE = 2  # its deltas together, in sizes of the whole weights
MAX_CHAIN_LENGTH = 500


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


class DeltaInfo(Record, frozen=True, kw_only=True):
    base: str  # the name of the sibling folder whose weights it changes
    base_digest: str  # the `weights_digest` of that one
    whole: str  # the name of the sibling with whole weights at the start of its chain
    crc: int  # of its `DELTA_FILE`


def is_delta(folder: Path) -> bool:
    return (folder / DELTA_INFO_FILE).exists()


def weights_digest(folder: Path) -> str:
    """Identifies a broadcast's weights by their checksums."""
    return hashlib.sha256((folder / CHECKSUMS_FILE).read_bytes()).hexdigest()


def chain_start(folder: Path) -> Path:
    """The oldest broadcast that this one needs."""
    return folder.with_name(read_record(folder / DELTA_INFO_FILE, DeltaInfo).whole) if is_delta(folder) else folder


@dataclass(frozen=True)
class Chain:
    """The folders that make up a broadcast's weights."""

    whole: Path | None  # None if the deltas go on from the weights that are held
    deltas: list[Path]  # oldest first

    @classmethod
    def of(cls, folder: Path, held: str | None = None, confined: Callable[[Path], Path] = Path) -> Self:
        """Follow and check each link, back to whole weights or to those whose digest is `held`.

        `confined` sees each file first, and raises if it may not be read.
        """
        deltas: list[Path] = []
        while is_delta(folder):
            info = read_record(confined(folder / DELTA_INFO_FILE), DeltaInfo)
            if not (folder / DELTA_FILE).is_file() or file_checksum(confined(folder / DELTA_FILE)) != info.crc:
                raise UserError(f"{folder / DELTA_FILE} is missing or damaged.")
            confined(folder / CHECKSUMS_FILE)
            deltas.insert(0, folder)
            if info.base_digest == held:
                return cls(None, deltas)
            folder = confined(folder.parent / info.base)
            if not confined(folder / CHECKSUMS_FILE).is_file():
                raise UserError(f"{deltas[0]} holds only what changed since {folder}, which is missing.")
            if folder in deltas or weights_digest(folder) != info.base_digest:
                raise UserError(f"{deltas[0]} was made from other weights than those that are now in {folder}.")
        return cls(folder, deltas)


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
