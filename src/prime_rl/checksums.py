"""An exact checksum of a tensor's values, which the trainer and the server can compare however each lays them out.

It is the sum, modulo 2**64, of a hash of each value's float32 bits, and 0 hashes to 0. So transposing, reordering,
padding with zeros and widening bfloat16 leave it as it is, and that of fused tensors or of shards is the sum of theirs.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from prime_rl.jit import as_array, bits_from_float, kernel, parallel, to_float
from prime_rl.transport.weights import TensorChecksum, WeightChecksums

MODULUS = 2**64
_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)  # odd, so that no two values share a hash
_VALUES_PER_THREAD = 2**17
_VALUES_PER_GPU_PASS = 2**22  # bounds the int64 temporaries, since the KV cache has taken the free memory


def weight_checksums(tensors: Iterable[tuple[str, torch.Tensor]]) -> WeightChecksums:
    return WeightChecksums(tensors={name: TensorChecksum(str(each.dtype), checksum(each)) for name, each in tensors})


def checksum(tensor: torch.Tensor) -> int:
    values = tensor.detach().contiguous().view(-1)
    if values.is_cpu and values.dtype in (torch.bfloat16, torch.float32):
        return sum(parallel(_sum_of_hashes, len(values), as_array(values), grain=_VALUES_PER_THREAD)) % MODULUS
    return int(sum(map(_sum_of_hashes_by_torch, values.split(_VALUES_PER_GPU_PASS)))) % MODULUS


def checksum_change(before: torch.Tensor, after: torch.Tensor) -> int:
    """What it adds to a tensor's checksum to replace these of its values with those."""
    return (checksum(after) - checksum(before)) % MODULUS


@kernel
def _sum_of_hashes(start: int, stop: int, values: Any) -> Any:
    total, part = np.uint64(0), values[start:stop]
    for i in range(len(part)):
        bits = np.uint64(np.uint32(bits_from_float(to_float(part[i]))))
        for multiplier in _MULTIPLIERS:
            bits *= np.uint64(multiplier)
            bits ^= bits >> np.uint64(32)
        total += bits
    return total


def _sum_of_hashes_by_torch(values: torch.Tensor) -> torch.Tensor:
    """torch's int64 wraps around as uint64 does, but shifts its sign in."""
    bits = values.float().view(torch.int32).long() & 0xFFFFFFFF
    for multiplier in _MULTIPLIERS:
        bits *= multiplier
        bits ^= bits >> 32 & 0xFFFFFFFF
    return bits.sum()
