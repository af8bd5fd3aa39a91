"""The trainer's processes: one, or as many as torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, distributed

from prime_rl.errors import UserError

COLLECTIVE_TIMEOUT_S = 1800  # the others wait while rank 0 writes a model


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def first(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def max(self, value: int) -> int:
        if self.world_size == 1:
            return value
        tensor = torch.tensor(value, device=self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return int(tensor)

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
