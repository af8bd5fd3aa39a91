"""A linear layer's weight in oneDNN's own layout, which is what the CPU multiplies by."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prime_rl.deltas import bits_of

_ROWS_EXPECTED = 64
_DIGITS = 2**12  # of a base in which a row's or a column's number fits the bits of an ordinary bfloat16
_ONE = 0x3F80  # the bits of 1.0 in bfloat16


class PackedLinear:
    """A layer's `cpu_linear`."""

    def __init__(self, weight: Tensor) -> None:
        self.packed, self._multiply = _pack(weight), torch.ops.mkldnn._linear_pointwise.default

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._multiply(x, self.packed, bias, "none", [], "")

    def locate(self, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        """The packed memory, and the places in it of these positions of the flattened weight."""
        by_row, by_column = _offsets(self.packed.shape, self.packed.dtype)
        rows = positions // len(by_column)
        return _memory(self.packed), torch.from_numpy(by_row[rows] + by_column[positions - rows * len(by_column)])


def pack_linear(layer: Any, remove_weight: bool) -> None:
    """Lay the weight out for oneDNN once. vLLM calls this after every load. A delta leaves `updated_linear` for it."""
    weight = layer.weight
    is_supported = weight.dtype != torch.bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if weight.is_meta or weight.ndim != 2 or not is_supported:
        layer.cpu_linear = torch.nn.functional.linear
    else:
        layer.cpu_linear = vars(layer).get("updated_linear") or PackedLinear(weight.data)


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS_EXPECTED)


def _memory(packed: Tensor) -> Tensor:
    """It is valid for as long as `packed` lives."""
    buffer = (ctypes.c_char * torch.ops.mkldnn._nbytes(packed)).from_address(torch.ops.mkldnn.data_ptr(packed))
    return torch.frombuffer(buffer, dtype=packed.dtype)


@cache
def _offsets(shape: torch.Size, dtype: torch.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Where each row and each column starts in the packed memory. A value lies at the sum of its two.

    oneDNN doesn't tell its layout, so this packs a matrix whose first row and column hold their own numbers.
    """
    rows, columns = shape
    numbers, found = torch.arange(rows + columns - 1), np.zeros(rows + columns - 1, np.int64)
    matrix, shift = torch.zeros(shape, dtype=dtype), 8 * (dtype.itemsize - 2)
    for unit in (1, _DIGITS)[: 1 + (len(numbers) > _DIGITS)]:
        marks = (numbers // unit % _DIGITS + _ONE) << shift
        bits_of(matrix)[:, 0], bits_of(matrix)[0, 1:] = marks[:rows], marks[rows:]
        packed = _pack(matrix)
        offsets = np.flatnonzero((bits := bits_of(_memory(packed)).numpy()) != 0)
        found += ((bits[offsets].astype(np.int64) >> shift) - _ONE) * unit
    offsets = offsets[found.argsort()]
    return offsets[:rows], np.concatenate([offsets[:1], offsets[rows:]]) - offsets[0]
