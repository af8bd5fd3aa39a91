"""Round the served matrices to a few bits, so that the sampler differs from the trainer by a chosen amount."""

import os

import torch
from torch import Tensor

from prime_rl.configs.inference import MAX_WEIGHT_BITS, MIN_WEIGHT_BITS
from prime_rl.errors import UserError

_VALUES_PER_PASS = 2**20  # bounds the float32 temporaries


def weight_bits() -> int | None:
    if not (text := os.environ.get("PRIME_RL_WEIGHT_BITS")):
        return None
    if not text.isdecimal() or not MIN_WEIGHT_BITS <= int(text) <= MAX_WEIGHT_BITS:
        raise UserError(f"PRIME_RL_WEIGHT_BITS must be from {MIN_WEIGHT_BITS} to {MAX_WEIGHT_BITS}, got {text!r}.")
    return int(text)


def is_matrix(tensor: Tensor) -> bool:
    """A stack of matrices, as experts have, counts too."""
    return tensor.ndim >= 2 and tensor.is_floating_point() and tensor.numel() > 0


def round_rows(matrix: Tensor, bits: int) -> Tensor:
    """A copy in which each row has `2**bits - 1` evenly spaced values, from minus to plus its largest magnitude."""
    rows = matrix.reshape(-1, matrix.shape[-1])
    rounded, rows_per_pass = torch.empty_like(rows), max(1, _VALUES_PER_PASS // rows.shape[1])
    for part, into in zip(rows.split(rows_per_pass), rounded.split(rows_per_pass), strict=True):
        values = part.float()
        step = values.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        into[:] = (values / step.where(step > 0, 1)).round_().mul_(step)
    return rounded.reshape(matrix.shape)
