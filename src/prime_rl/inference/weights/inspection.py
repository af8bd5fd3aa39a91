"""Everything that can be checked of an update while the old weights still serve. Each check raises UserError."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from prime_rl.adapters import Adapter, read_adapter_config
from prime_rl.checksums import weight_checksums
from prime_rl.errors import UserError
from prime_rl.files.records import read_record
from prime_rl.inference.weights.base import BaseReport
from prime_rl.inference.weights.layout import Layout, Shapes
from prime_rl.transport.weights import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    CHECKSUMS_FILE,
    NCCL_FILE,
    AdapterChecksums,
    NcclBroadcast,
    TensorChecksum,
    WeightChecksums,
)

NAMES_SHOWN = 3

Checksums = dict[str, TensorChecksum]
Confine = Callable[[Path], Path]
"""Resolves a path, and raises if the server may not read it."""


@dataclass(frozen=True)
class FullUpdate:
    folder: Path
    nccl: NcclBroadcast | None
    checksums: Checksums | None  # the trainer's, if it sent any


@dataclass(frozen=True)
class AdapterUpdate:
    folder: Path
    nccl: NcclBroadcast | None
    checksums: AdapterChecksums | None


def inspect_update(layout: Layout, folder: Path, confined: Confine) -> FullUpdate | AdapterUpdate:
    nccl, files = None, sorted(folder.glob("*.safetensors"))
    if (folder / NCCL_FILE).exists():
        nccl, files = read_record(confined(folder / NCCL_FILE), NcclBroadcast), []
        shapes: Shapes = dict(zip(nccl.update_info["names"], map(tuple, nccl.update_info["shapes"]), strict=True))
    elif files:
        shapes = _read_shapes(map(confined, files))
    else:
        raise UserError(f"{folder} holds no safetensors files.")
    if (folder / (ADAPTER_CONFIG_FILE if nccl else ADAPTER_FILE)).exists():
        if len(files) > 1:
            raise UserError(f"{folder} holds both an adapter and other weights.")
        _require_finite(files)
        return AdapterUpdate(folder, nccl, _inspect_adapter(layout, folder, shapes, files, confined))
    layout.require_same_model(shapes)
    _require_finite(files)
    checksums = None
    if (folder / CHECKSUMS_FILE).exists():
        checksums = read_record(confined(folder / CHECKSUMS_FILE), WeightChecksums).tensors
        _require_same_names(folder, checksums, shapes)
    _require_still_tied(layout, shapes, files, checksums)
    return FullUpdate(folder, nccl, checksums)


def _inspect_adapter(
    layout: Layout, folder: Path, shapes: Shapes, files: list[Path], confined: Confine
) -> AdapterChecksums | None:
    confined(folder / ADAPTER_CONFIG_FILE)
    announced = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    adapter = Adapter(read_adapter_config(folder), load_file(files[0]) if files else announced)
    layout.require_mergeable(adapter.shapes)
    if not (folder / CHECKSUMS_FILE).exists():
        return None
    checksums = read_record(confined(folder / CHECKSUMS_FILE), AdapterChecksums)
    _require_same_names(folder, checksums.tensors, shapes)
    _require_still_tied(layout, checksums.base, [], checksums.base)
    for name, sent in checksums.base.items():
        if not isinstance(getattr(torch, sent.dtype.removeprefix("torch."), None), torch.dtype):
            raise UserError(f"{folder / CHECKSUMS_FILE} gives {name} the unknown dtype {sent.dtype!r}.")
    if files and (differing := checksums.differences(adapter.checksums(base={}))):
        raise UserError(f"The adapter in {folder} is not the trained one. It differs in {some(differing)}.")
    return checksums


def require_base(layout: Layout, reports: Sequence[BaseReport], trained: Checksums | None) -> None:
    """The files that the server started from must be as they were, and hold the trainer's base, if that is known."""
    if changed := next((report.changed_file for report in reports if report.changed_file), None):
        raise UserError(f"The server's starting weights have changed since it started, in {changed}. Restart it.")
    if trained is None:
        return
    ours = {name: value for report in reports for name, value in report.checksums.items()}
    theirs = {layout.match(name): sent.value for name, sent in trained.items()}
    names = sorted(name for name in layout.shapes.keys() | theirs.keys() if not layout.is_optional(name))
    if differing := [name for name in names if name not in ours or ours[name] != theirs.get(name)]:
        raise UserError(
            f"The adapter was trained on another base than the server's: they differ in {some(differing)}. "
            "Start the server from the trainer's starting weights."
        )


def some(names: list[str]) -> str:
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {len(names) - NAMES_SHOWN} more" if names[NAMES_SHOWN:] else "")


def _require_same_names(folder: Path, checksums: Mapping[str, TensorChecksum], shapes: Shapes) -> None:
    if odd := sorted(checksums.keys() ^ shapes.keys()):
        raise UserError(f"{folder / CHECKSUMS_FILE} is of other weights: only one of the two has {odd[0]}.")


def _read_shapes(files: Iterable[Path]) -> Shapes:
    shapes: Shapes = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            shapes |= {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.offset_keys()}
    return shapes


def _require_finite(files: list[Path]) -> None:
    for file in files:
        with safe_open(file, "pt") as tensors:
            for name in tensors.offset_keys():
                tensor = tensors.get_tensor(name)
                if tensor.itemsize > 1 and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
                    raise UserError(f"{name} in {file} holds NaN or infinity.")


def _require_still_tied(layout: Layout, names: Iterable[str], files: list[Path], checksums: Checksums | None) -> None:
    """An engine that has tied the head to the embedding would drop a head of its own without a word."""
    pair = [name for name in names if layout.is_tied_head(name) or layout.match(name) == layout.tied_embedding]
    if len(pair) < 2:
        return
    found = dict(checksums or {})
    for file in [] if checksums else files:
        with safe_open(file, "pt") as tensors:
            stored = set(pair).intersection(tensors.offset_keys())
            found |= weight_checksums((name, tensors.get_tensor(name)) for name in stored).tensors
    if len({found[name].value for name in pair if name in found}) > 1:
        raise UserError(
            f"{' and '.join(pair)} differ in these weights, but are tied in the served model. "
            "Set tie_word_embeddings to false in the config.json of the model that the server starts from."
        )
