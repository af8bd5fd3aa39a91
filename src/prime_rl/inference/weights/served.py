"""Check an update, load it, and prove the result."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest

from prime_rl.errors import UserError
from prime_rl.inference.weights.base import Dtypes, compare_merged
from prime_rl.inference.weights.inspection import (
    AdapterUpdate,
    FullUpdate,
    inspect_update,
    require_base,
    some,
)
from prime_rl.inference.weights.layout import Layout
from prime_rl.inference.weights.worker import (
    base_reports,
    held_by_workers,
    merge_in_workers,
    restore_workers,
    worker_layouts,
)
from prime_rl.transport.weights import CHECKSUMS_FILE, LISTENING_FILE, NcclBroadcast
from prime_rl.transport.wire import WeightUpdate

logger = logging.getLogger(f"vllm.{__name__}")  # vLLM's server silences the warnings of other loggers

NO_VERSION = -1
"""The policy version while the weights are a mixture or disproved, after an update that failed."""

_STARTING = "the starting weights"
_NO_CHECKSUMS = f"the update has no {CHECKSUMS_FILE}"

Load = Callable[[], Awaitable[str | None]]
"""Loads an update that has passed its checks, and proves it. Returns why, if the proof is not complete."""


class LoadError(Exception):
    """The engine failed to load weights that had passed every check. Nothing is sampled until an update succeeds."""


class ServedPolicy:
    """The policy version that an engine serves, and the only way to change it."""

    def __init__(self, engine: Any, weights_dir: Path) -> None:
        self.version = 0
        self.unproven: str | None = None
        """Why the last update could not be checked in full against the trainer's checksums."""
        self._engine, self._weights_dir = engine, weights_dir.resolve()
        self._layout: Layout | None = None
        self._loaded: object = _STARTING
        self._nccl_group: dict[str, Any] | None = None
        self._one_at_a_time = asyncio.Lock()

    async def update(self, update: WeightUpdate) -> None:
        """Raises UserError, with nothing changed, for an update that is unfit. Repeating an update does nothing."""
        if update.version < 0:
            raise UserError(f"A policy version can't be negative, got {update.version}.")
        if update.version and update.path is None:
            raise UserError(f"Policy version {update.version} needs a path. Only version 0, {_STARTING}, has none.")
        async with self._one_at_a_time:
            if self._layout is None:
                self._layout = Layout(await worker_layouts(self._engine), await held_by_workers(self._engine))
            try:
                if (identity := self._identity(update)) == self._loaded:
                    return
                load = await self._check(self._layout, update.path)
            except (OSError, ValueError, RuntimeError, SafetensorError) as error:
                raise UserError(f"Can't read the weights in {update.path!r}: {error}") from error
            self._loaded = None
            await self._swap(update.version, load)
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
        update = await asyncio.to_thread(inspect_update, layout, self._confined(Path(path)), self._confined)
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

    async def _swap(self, version: int, load: Load) -> None:
        engine = self._engine
        # Requests in flight keep their tokens, but like the prefix cache they lose their KV, and compute it anew.
        await engine.pause_generation(mode="keep", clear_cache=True)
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
            whose = "the trainer's" if version else "the expected"
            logger.info("Serving policy version %d, which matches %s checksums", version, whose)

    async def _load(self, layout: Layout, update: FullUpdate) -> str | None:
        if update.nccl is None:
            await self._engine.collective_rpc("reload_weights", kwargs={"weights_path": str(update.folder)})
        else:
            await self._listen(update.folder, update.nccl)
            await self._engine.start_weight_update()
            await self._engine.update_weights(WeightTransferUpdateRequest(update.nccl.update_info))
            await self._engine.finish_weight_update()
        if update.checksums is None:
            return _NO_CHECKSUMS
        return _verdict(*layout.compare(update.checksums, await held_by_workers(self._engine)))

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
        raise LoadError(f"the served weights are not the trained ones. Checksums differ in {some(differing)}.")
    return f"the engine rounds, quantises, transforms or skips {some(unchecked)}" if unchecked else None
