"""The sparse head's two products in numba. `gpu_kernels` has the same two."""

import numpy as np
import torch
from torch import Tensor

from prime_rl.jit import as_array, kernel, like, parallel, to_float

_PRODUCTS_PER_THREAD = 1 << 20
_DTYPES = (torch.float32, torch.bfloat16)


def dots(hidden: Tensor, weight: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    """`hidden[rows[e]] @ weight[ids[e]]` for each entry `e`, in float32."""
    out = torch.empty(len(ids), dtype=torch.float32)
    arrays = _matrix(hidden), _matrix(weight), as_array(rows), as_array(ids), as_array(out)
    parallel(_dots, len(ids), *arrays, grain=_PRODUCTS_PER_THREAD // hidden.shape[1])
    return out


def weighted_sums(table: Tensor, offsets: Tensor, picks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Row `i` is the float32 sum of `scales[e] * table[picks[e]]` for `offsets[i] <= e < offsets[i + 1]`."""
    out = torch.empty(len(offsets) - 1, table.shape[1], dtype=dtype if dtype in _DTYPES else torch.float32)
    bounds = as_array(offsets)
    arrays = _matrix(table), bounds, as_array(picks), as_array(scales), as_array(out)

    # Threads share out the entries, not the rows, because a few rows hold most of the entries.
    def work(start: int, stop: int) -> None:
        first, last = bounds.searchsorted([start, stop]).tolist()
        _weighted_sums(first, last, *arrays, np.empty(table.shape[1], np.float32))

    parallel(work, len(picks), grain=_PRODUCTS_PER_THREAD // table.shape[1])
    out[bounds.searchsorted(len(picks)) :] = 0  # empty rows at the end are in no thread's share
    return out.to(dtype)


def _matrix(tensor: Tensor) -> np.ndarray:
    return as_array(tensor.contiguous() if tensor.dtype in _DTYPES else tensor.float().contiguous())


@kernel
def _dots(
    start: int, stop: int, hidden: np.ndarray, weight: np.ndarray, rows: np.ndarray, ids: np.ndarray, out: np.ndarray
) -> None:
    for entry in range(start, stop):
        row, token = rows[entry], ids[entry]
        total = np.float32(0)
        for j in range(hidden.shape[1]):
            total += to_float(hidden[row, j]) * to_float(weight[token, j])
        out[entry] = total


@kernel
def _weighted_sums(
    start: int,
    stop: int,
    table: np.ndarray,
    offsets: np.ndarray,
    picks: np.ndarray,
    scales: np.ndarray,
    out: np.ndarray,
    total: np.ndarray,
) -> None:
    for row in range(start, stop):
        for j in range(len(total)):
            total[j] = 0
        for entry in range(offsets[row], offsets[row + 1]):
            pick, scale = picks[entry], scales[entry]
            for j in range(len(total)):
                total[j] += scale * to_float(table[pick, j])
        for j in range(len(total)):
            out[row, j] = like(out, total[j])
