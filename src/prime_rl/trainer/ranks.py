"""The trainer's processes, one or as many as torchrun started, and what they do to files together."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, distributed

from prime_rl.errors import UserError
from prime_rl.files.atomic import exists_now, partial_path, publishing
from prime_rl.files.crc import file_checksum, followed_by
from prime_rl.host import interface_to

COLLECTIVE_TIMEOUT_S = 1800  # the others wait while rank 0 writes a model


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    group: Any = None  # of their collectives, if it is not torch's default

    @property
    def first(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            distributed.all_reduce(tensor, group=self.group)
        return tensor

    def max(self, value: int) -> int:
        if self.world_size == 1:
            return value
        tensor = torch.tensor(value, device=self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX, self.group)
        return int(tensor)

    def for_thread(self) -> "Ranks":
        """The same ranks on the host, with collectives of their own that can't get mixed up with these."""
        if self.world_size == 1:
            return ALONE
        if "GLOO_SOCKET_IFNAME" not in os.environ and (name := interface_to(os.environ.get("MASTER_ADDR", ""))):
            os.environ["GLOO_SOCKET_IFNAME"] = name  # Gloo would take the host's own name, which may mean loopback
        try:
            group = distributed.new_group(backend="gloo", timeout=timedelta(seconds=COLLECTIVE_TIMEOUT_S))
        except RuntimeError as error:
            raise UserError(
                f"The trainer's ranks can't connect by Gloo, which checkpoints need ({error}). "
                "Set GLOO_SOCKET_IFNAME to a network interface that their hosts share."
            ) from error
        return Ranks(ALONE.device, self.rank, self.world_size, group)

    def mesh(self) -> Any:
        from torch.distributed.device_mesh import init_device_mesh  # a slow import that one rank can do without

        return init_device_mesh(self.device.type, (self.world_size,))

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, as MessagePack carries it. torch's own way to gather objects would pickle them."""
        if self.world_size == 1:
            return [value]
        own, sizes = msgspec.msgpack.encode(value), np.zeros(self.world_size + 1, np.int64)
        sizes[self.rank + 1] = len(own)
        starts = self._sum_array(sizes).cumsum()
        joined = np.zeros(starts[-1], np.uint8)
        joined[starts[self.rank] : starts[self.rank + 1]] = np.frombuffer(own, np.uint8)
        joined = self._sum_array(joined)
        return [msgspec.msgpack.decode(joined[start:end].data) for start, end in pairwise(starts)]

    def _sum_array(self, array: np.ndarray) -> np.ndarray:
        return self.sum(torch.from_numpy(array).to(self.device)).cpu().numpy()

    @contextmanager
    def together(self) -> Iterator[None]:
        """A barrier, at which a `UserError` on any rank becomes one on all. The body must not hold a collective."""
        try:
            yield
        except UserError:
            self.max(self.rank)
            raise
        if (failed := self.max(-1)) >= 0:
            raise UserError(f"Trainer rank {failed} failed, and its message says why.")


ALONE = Ranks(torch.device("cpu"))


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, without the import."""
    return hasattr(tensor, "to_local")


def own_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def join_ranks(wait_timeout_s: float = 0) -> Ranks:
    """This process's place among those that torchrun started. The first call connects them.

    `wait_timeout_s` is how long one rank may wait for another process while the rest are in a collective.
    """
    has_gpu = torch.cuda.is_available()
    if not distributed.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return Ranks(torch.device("cuda", torch.cuda.current_device())) if has_gpu else ALONE
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if has_gpu else torch.device("cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        timeout = timedelta(seconds=COLLECTIVE_TIMEOUT_S + wait_timeout_s)
        distributed.init_process_group("nccl" if has_gpu else "gloo", timeout=timeout)
    return Ranks(device, distributed.get_rank(), distributed.get_world_size())


@contextmanager
def writing_together(destination: Path, ranks: Ranks) -> Iterator[None]:
    """`Ranks.together`, for a body that writes to what will be `destination`."""
    with ranks.together():
        try:
            yield
        except OSError as error:
            raise UserError(f"Can't write {destination}: {error.strerror or error}") from error


@contextmanager
def publishing_together(destination: Path, ranks: Ranks, *, durable: bool = False) -> Iterator[Path]:
    """Yield a scratch folder for all ranks to write in, which then becomes `destination`."""
    with ExitStack() as publication:
        with writing_together(destination, ranks):
            if ranks.first:
                publication.enter_context(publishing(destination, durable=durable)).mkdir()
        with ranks.together():
            if not exists_now(scratch := partial_path(destination)):  # a host may remember an earlier one of that name
                raise UserError(
                    f"Can't write {destination}: trainer rank {ranks.rank} does not see the folder that rank 0 made "
                    "for it. All ranks write there, so it must be on a file system that their hosts share."
                )
        yield scratch
        ranks.max(0)  # until the last has finished writing
        with ranks.together():
            publication.close()


def tensor_file_checksums(folder: Path, ranks: Ranks) -> dict[str, int]:
    """The CRC-32 of each safetensors file, by its name. Each rank reads an equal stretch of all their bytes."""
    with ranks.together(), _reading(folder):
        paths = sorted(folder.glob("*.safetensors")) if ranks.first else []
        sizes = {path.name: path.stat().st_size for path in paths}
    sizes = ranks.gather(sizes)[0]
    start, end = (sum(sizes.values()) * rank // ranks.world_size for rank in (ranks.rank, ranks.rank + 1))
    own = {}
    with ranks.together(), _reading(folder):
        for name, size in sizes.items():
            if (first := max(start, 0)) < (last := min(end, size)):
                own[name] = followed_by(file_checksum(folder / name, first, last), size - last)
            start, end = start - size, end - size
    checksums = dict.fromkeys(sizes, 0)
    for terms in ranks.gather(own):
        for name, term in terms.items():
            checksums[name] ^= term
    return checksums


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Can't read {error.filename or folder}: {error.strerror}") from error
