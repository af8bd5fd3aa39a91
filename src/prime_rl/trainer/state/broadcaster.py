"""One policy version after another: each as a delta from the last if few values have changed, or else whole."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from prime_rl.checksums import MODULUS, checksum_change
from prime_rl.configs.shared import MAX_DELTA_SHARE
from prime_rl.deltas import Changes, bits_of
from prime_rl.errors import UserError
from prime_rl.files.atomic import file_version
from prime_rl.files.crc import file_checksum
from prime_rl.files.records import read_record, write_record
from prime_rl.trainer.model.assembly import Assembly, Tensors, joined_checksums
from prime_rl.trainer.model.policy import Policy
from prime_rl.trainer.ranks import own_shard, publishing_together, writing_together
from prime_rl.trainer.state.broadcast import Send, broadcast
from prime_rl.trainer.state.export import write_tensors
from prime_rl.transport.weights import (
    CHECKSUMS_FILE,
    DELTA_FILE,
    DELTA_INFO_FILE,
    MAX_CHAIN_LENGTH,
    MAX_CHAIN_SIZE,
    WEIGHTS_FILE,
    DeltaInfo,
    TensorChecksum,
    WeightChecksums,
    weights_digest,
)

_SAMPLED_VALUES = 2**16


@dataclass(frozen=True)
class _Published:
    """The last broadcast, and the chain that it ends."""

    folders: dict[Path, object]  # the whole one and then each delta, stamped to notice if any is deleted or replaced
    sample: Tensor  # of this rank's values
    room_bytes: int  # for further deltas
    tensors: Tensors | None = None  # this rank's parts, on the host. The first delta reads them from the whole


class Broadcaster:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.ranks = policy, policy.ranks
        self._last: _Published | None = None

    def publish(self, destination: Path, send: Send | None = None, max_share: float = MAX_DELTA_SHARE) -> int:
        """Return the update's size in bytes. It is a delta if no more than `max_share` of the values have changed.

        A delta needs the earlier broadcasts of its chain to stay beside it.
        """
        last, self._last = self._last, None  # a failure may leave its tensors half changed
        sends, is_whole = self.ranks.max(int(send is not None)), self.ranks.max(int(not max_share))
        if sends or is_whole or self.policy.lora:
            broadcast(self.policy, destination, send)
            values = sum(each.numel() for each in self.policy.trained().values())
            return self._size(destination) + sends * values * self.policy.dtype.itemsize
        sample = self._sample()
        if last and self._can_follow(last, destination) and self._share_changed(last.sample, sample) <= max_share:
            tensors, size = self._write_delta(last, destination), self._size(destination)
            folders = last.folders | {destination: _stamp(destination)}
            self._last = _Published(folders, sample, last.room_bytes - size, tensors)
        else:
            del last
            broadcast(self.policy, destination)
            size = self._size(destination)
            self._last = _Published({destination: _stamp(destination)}, sample, MAX_CHAIN_SIZE * size)
        return size

    def _size(self, folder: Path) -> int:
        return self.ranks.max(sum(file.stat().st_size for file in folder.glob("*")) if self.ranks.first else 0)

    def _sample(self) -> Tensor:
        shards = [own_shard(each.detach()).reshape(-1) for each in self.policy.trained().values()]
        stride = sum(map(len, shards)) // _SAMPLED_VALUES | 1
        return bits_of(torch.cat([shard[::stride].to(self.policy.dtype) for shard in shards]))

    def _share_changed(self, before: Tensor, now: Tensor) -> float:
        counts = torch.tensor([(before != now).sum(), len(now)], device=self.ranks.device)
        changed, sampled = self.ranks.sum(counts).tolist()
        return changed / sampled

    def _can_follow(self, last: _Published, destination: Path) -> bool:
        is_beside = destination.parent == next(iter(last.folders)).parent and destination not in last.folders
        is_intact = not self.ranks.first or all(_stamp(folder) == stamp for folder, stamp in last.folders.items())
        has_room = last.room_bytes > 0 and len(last.folders) <= MAX_CHAIN_LENGTH
        return not self.ranks.max(int(not (is_beside and is_intact and has_room)))

    def _write_delta(self, last: _Published, destination: Path) -> Tensors:
        """Return this rank's tensors as they now are."""
        from zstandard import ZstdCompressor  # here, so that `scripts/check_gpu.py` runs without it

        chain = list(last.folders)
        ranks, base, own, encoded = self.ranks, chain[-1], [], {}
        assembly = Assembly(self.policy.model, self.policy.trained(), self.policy.dtype, ranks)
        with writing_together(destination, ranks):
            known = read_record(base / CHECKSUMS_FILE, WeightChecksums).tensors
            if (held := last.tensors) is None:
                held = _read(base / WEIGHTS_FILE, assembly.metadata(assembly.own_parts))
        broken, zstd = [], ZstdCompressor(level=1)
        for part in assembly.own():
            for name, tensor in part.items():
                changes, before, after = Changes.catch_up(held[name], tensor.contiguous().cpu())
                own.append((name, known[name].dtype, (known[name].value + checksum_change(before, after)) % MODULUS))
                if len(after):
                    encoded[name] = changes.encode(zstd)
                    broken += [name] * (not math.isfinite(after.sum(dtype=torch.float64)))
        with ranks.together():
            if broken:
                raise UserError(f"Can't publish {destination}: {broken[0]} holds NaN or infinity.")
        checksums = joined_checksums(own, ranks)
        with publishing_together(destination, ranks) as scratch:
            write_tensors(scratch / DELTA_FILE, encoded, [dict(encoded)], ranks, destination)
            with writing_together(destination, ranks):
                if ranks.first:
                    _describe(scratch, chain, checksums)
        return held


def _describe(folder: Path, chain: list[Path], checksums: dict[str, TensorChecksum]) -> None:
    whole, base = chain[0], chain[-1]
    shutil.copyfile(base / "config.json", folder / "config.json")
    write_record(folder / CHECKSUMS_FILE, WeightChecksums(tensors=checksums))
    crc = file_checksum(folder / DELTA_FILE)
    write_record(
        folder / DELTA_INFO_FILE, DeltaInfo(base=base.name, base_digest=weights_digest(base), whole=whole.name, crc=crc)
    )


def _read(path: Path, names: Tensors) -> Tensors:
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in names}


def _stamp(folder: Path) -> object:
    return file_version(folder / CHECKSUMS_FILE)
