"""Check an update while the old weights still serve, load it, and prove the result."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest

from prime_rl.adapters import Adapter, read_adapter_config
from prime_rl.checksums import weight_checksums
from prime_rl.errors import UserError
from prime_rl.files.records import read_record
from prime_rl.inference.weights.base import BaseReport, Dtypes, compare_merged
from prime_rl.inference.weights.layout import Layout, Shapes
from prime_rl.inference.weights.loading import weight_bits
from prime_rl.inference.weights.worker import (
    base_reports,
    held_by_workers,
    merge_in_workers,
    restore_workers,
    stage_in_workers,
    worker_layouts,
    write_in_workers,
)
from prime_rl.transport.weights import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    CHECKSUMS_FILE,
    LISTENING_FILE,
    NCCL_FILE,
    AdapterChecksums,
    Chain,
    NcclBroadcast,
    TensorChecksum,
    WeightChecksums,
    is_delta,
    weights_digest,
)
from prime_rl.transport.wire import WeightUpdate

logger = logging.getLogger(f"vllm.{__name__}")  # vLLM's server silences the warnings of other loggers

NAMES_SHOWN = 3
DELTAS_PER_AUDIT = 50  # a delta reads only the values that it changes, so now and then all are read

Checksums = dict[str, TensorChecksum]
Confine = Callable[[Path], Path]
"""Resolves a path, and raises if the server may not read it."""

NO_VERSION = -1
"""The policy version while the weights are a mixture or disproved, after an update that failed."""

_STARTING = "the starting weights"
_NO_CHECKSUMS = f"the update has no {CHECKSUMS_FILE}"

Load = Callable[[], Awaitable[str | None]]
"""Loads an update that has passed its checks, and proves it. Returns why, if the proof is not complete."""


@dataclass(frozen=True)
class FullUpdate:
    folder: Path
    nccl: NcclBroadcast | None
    checksums: Checksums | None  # the trainer's, if it sent any


@dataclass(frozen=True)
class DeltaUpdate:
    """One that goes on from the weights that the engine holds."""

    deltas: list[Path]
    checksums: Checksums


@dataclass(frozen=True)
class AdapterUpdate:
    folder: Path
    nccl: NcclBroadcast | None
    checksums: AdapterChecksums | None


class LoadError(Exception):
    """The engine failed to load weights that had passed every check. Nothing is sampled until an update succeeds."""


class ServedPolicy:
    """The policy version that an engine serves, and the only way to change it."""

    def __init__(self, engine: Any, weights_dir: Path) -> None:
        self.version = 0
        self.unproven: str | None = None
        """Why the last update could not be checked in full against the trainer's checksums."""
        self._failed_delta: str | None = None  # since the last whole weights
        self._deltas_written = 0
        self._digest: str | None = None  # of the broadcast that it is proven to hold
        self._engine, self._weights_dir = engine, weights_dir.resolve()
        self._layout: Layout | None = None
        self._loaded: object = _STARTING
        self._nccl_group: dict[str, Any] | None = None
        self._one_at_a_time = asyncio.Lock()
        self.is_asleep = False

    @property
    def no_deltas(self) -> str | None:
        """Why the engine can't apply a delta in place. It then reads the delta's whole chain."""
        if weight_bits():
            return "it rounds its weights"
        return (self._layout and self._layout.no_deltas) or self._failed_delta

    async def sleep(self) -> None:
        """Move the weights to the host and give up the KV cache. Requests in flight are aborted."""
        async with self._one_at_a_time:
            if not self.is_asleep:
                self.is_asleep = True
                await self._engine.sleep(level=1)

    async def wake(self) -> None:
        async with self._one_at_a_time:
            await self._wake()

    async def _wake(self) -> None:
        if self.is_asleep:
            await self._engine.wake_up()
            self.is_asleep = False

    async def update(self, update: WeightUpdate) -> None:
        """Check, load and verify new weights. A repeat does nothing, and a UserError leaves the old ones serving."""
        if update.version < 0:
            raise UserError(f"A policy version can't be negative, got {update.version}.")
        if update.version and update.path is None:
            raise UserError(f"Policy version {update.version} needs a path. Only version 0, {_STARTING}, has none.")
        async with self._one_at_a_time:
            await self._wake()
            if self._layout is None:
                self._layout = Layout(await worker_layouts(self._engine), await held_by_workers(self._engine))
            try:
                if (identity := self._identity(update)) == self._loaded:
                    return
                load = await self._check(self._layout, update.path)
            except (OSError, ValueError, RuntimeError, SafetensorError) as error:
                raise UserError(f"Can't read the weights in {update.path!r}: {error}") from error
            self._loaded = self._digest = None
            await self._swap(update, load)
            self._loaded = identity

    def _identity(self, update: WeightUpdate) -> object:
        if update.path is None:
            return _STARTING
        folder = self._confined(Path(update.path))
        files = [self._confined(file) for file in sorted(folder.glob("*.safetensors"))]
        return update.version, folder, [(file, file.stat().st_mtime_ns) for file in files]

    def _confined(self, path: Path) -> Path:
        if not (resolved := path.resolve()).is_relative_to(self._weights_dir):
            raise UserError(f"{path} is outside the folder that this server loads weights from, {self._weights_dir}.")
        return resolved

    async def _check(self, layout: Layout, path: str | None) -> Load:
        if path is None:
            require_base(layout, await base_reports(self._engine, {}), None)
            return partial(self._restore, layout)
        folder, held = self._confined(Path(path)), None if self.no_deltas else self._digest
        update = await asyncio.to_thread(inspect_update, layout, folder, self._confined, held)
        if isinstance(update, DeltaUpdate):
            if await self._stage(layout, update):
                return partial(self._write_staged, layout, update.checksums, weights_digest(folder))
            return await self._check(layout, path)
        if update.nccl:
            self._require_own_group(update.nccl)
        if isinstance(update, FullUpdate):
            return partial(self._load, layout, update)
        base = update.checksums.base if update.checksums else None
        dtypes = layout.dtypes(base)
        require_base(layout, await base_reports(self._engine, dtypes if base else {}), base)
        return partial(self._merge, layout, update, dtypes)

    def _require_own_group(self, broadcast: NcclBroadcast) -> None:
        if self._engine.vllm_config.weight_transfer_config is None:
            raise UserError('These weights come by NCCL. Start the server with weight_broadcast.type = "nccl".')
        workers = self._engine.vllm_config.parallel_config.world_size_across_dp
        if (receivers := broadcast.init_info["world_size"] - 1) != workers:
            raise UserError(f"The trainer sends by NCCL to {receivers} GPUs, but this server has {workers}.")

    async def _swap(self, update: WeightUpdate, load: Load) -> None:
        engine, version, started = self._engine, update.version, time.perf_counter()
        # Requests in flight keep their tokens. If they lose their KV with the prefix cache, they compute it anew.
        # The engine's own `pause_generation` makes this call, and then sleeps for as long as a delta takes.
        await engine.engine_core.pause_generation_async(mode="keep", clear_cache=not update.keep_cache)
        try:
            self.unproven = await load()
            await engine.update_weight_version(str(version))
            self.version = version
        except Exception as error:
            self.version = NO_VERSION
            await engine.pause_generation(mode="abort")
            raise LoadError(f"Loading policy version {version} failed: {error}") from error
        finally:
            await engine.resume_generation()
        if self.unproven:
            logger.warning("Serving policy version %d without proof: %s", version, self.unproven)
        else:
            whose, pause_ms = "the trainer's" if version else "the expected", 1e3 * (time.perf_counter() - started)
            served = f"Serving policy version {version}, which matches {whose} checksums"
            logger.info("%s, after a pause of %.0f ms", served, pause_ms)

    async def _load(self, layout: Layout, update: FullUpdate) -> str | None:
        if update.nccl is None:
            await self._engine.collective_rpc("prime_rl_load", args=(str(update.folder),))
        else:
            await self._listen(update.folder, update.nccl)
            await self._engine.start_weight_update()
            await self._engine.update_weights(WeightTransferUpdateRequest(update.nccl.update_info))
            await self._engine.finish_weight_update()
        if update.checksums is None:
            return _NO_CHECKSUMS
        unproven = _verdict(*layout.compare(update.checksums, await held_by_workers(self._engine)))
        self._digest = None if unproven else weights_digest(update.folder)
        if unproven or not is_delta(update.folder):
            self._failed_delta = unproven
        return unproven

    async def _stage(self, layout: Layout, update: DeltaUpdate) -> bool:
        """Whether the deltas will give the trained weights. That is known before any is changed."""
        differing, unchecked = layout.compare(update.checksums, await stage_in_workers(self._engine, update.deltas))
        if wrong := differing + unchecked:
            self._failed_delta = f"a delta would have left {_first_few(wrong)} unlike the trainer's"
            logger.warning("Loading %s from its whole chain, since %s.", update.deltas[-1], self.no_deltas)
        return not wrong

    async def _write_staged(self, layout: Layout, checksums: Checksums, digest: str) -> None:
        _verdict(await write_in_workers(self._engine), [])
        if self._deltas_written % DELTAS_PER_AUDIT == 0:
            _verdict(*layout.compare(checksums, await held_by_workers(self._engine)))
        self._digest, self._deltas_written = digest, self._deltas_written + 1

    async def _merge(self, layout: Layout, update: AdapterUpdate, dtypes: Dtypes) -> str | None:
        if update.nccl:
            await self._listen(update.folder, update.nccl)
        merges = await merge_in_workers(self._engine, update.folder, update.nccl, dtypes)
        if update.checksums is None:
            return _NO_CHECKSUMS
        return _verdict(*compare_merged(layout, update.checksums, merges, await held_by_workers(self._engine)))

    async def _restore(self, layout: Layout) -> str | None:
        await restore_workers(self._engine)
        return _verdict(*layout.compare_with_start(await held_by_workers(self._engine)))

    async def _listen(self, folder: Path, broadcast: NcclBroadcast) -> None:
        (folder / LISTENING_FILE).touch()
        if broadcast.init_info != self._nccl_group:
            await self._engine.init_weight_transfer_engine(WeightTransferInitRequest(broadcast.init_info))
            self._nccl_group = broadcast.init_info


def _verdict(differing: list[str], unchecked: list[str]) -> str | None:
    """Raises if the engine holds other values than the trainer's. Returns why, if some can't be compared."""
    if differing:
        raise LoadError(f"the served weights are not the trained ones. Checksums differ in {_first_few(differing)}.")
    return f"the engine rounds, quantises, transforms or skips {_first_few(unchecked)}" if unchecked else None


def inspect_update(
    layout: Layout, folder: Path, confined: Confine, held: str | None = None
) -> FullUpdate | DeltaUpdate | AdapterUpdate:
    """`held` is the digest of the engine's weights, if a delta may go on from them."""
    chain = Chain.of(folder, held, confined)
    if chain.whole is None:
        sent = read_record(folder / CHECKSUMS_FILE, WeightChecksums).tensors
        _require_still_tied(layout, sent, [], sent)
        return DeltaUpdate(chain.deltas, sent)
    nccl, files = None, sorted(chain.whole.glob("*.safetensors"))
    if (folder / NCCL_FILE).exists():
        nccl, files = read_record(confined(folder / NCCL_FILE), NcclBroadcast), []
        shapes: Shapes = dict(zip(nccl.update_info["names"], map(tuple, nccl.update_info["shapes"]), strict=True))
    elif files:
        shapes = _read_shapes(map(confined, files))
    else:
        raise UserError(f"{chain.whole} holds no safetensors files.")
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
        raise UserError(f"The adapter in {folder} is not the trained one. It differs in {_first_few(differing)}.")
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
            f"The adapter was trained on another base than the server's: they differ in {_first_few(differing)}. "
            "Start the server from the trainer's starting weights."
        )


def _first_few(names: list[str]) -> str:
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
