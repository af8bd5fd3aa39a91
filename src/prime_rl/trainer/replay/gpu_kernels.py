"""The sparse head's two products in Triton. `cpu_kernels` has the same two.

Each output element has one writer, so there are no atomics and a run repeats bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCKS = {"ENTRIES": 16, "COLUMNS": 256}


def dots(hidden: Tensor, weight: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    """`hidden[rows[e]] @ weight[ids[e]]` for each entry `e`, in float32."""
    out = torch.empty(len(ids), dtype=torch.float32, device=hidden.device)
    if len(out):
        grid = (triton.cdiv(len(ids), BLOCKS["ENTRIES"]),)
        with torch.cuda.device_of(out):
            dots_kernel[grid](
                hidden.contiguous(), weight.contiguous(), rows, ids, out, len(ids), hidden.shape[1], **BLOCKS
            )
    return out


def weighted_sums(table: Tensor, offsets: Tensor, picks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Row `i` is the float32 sum of `scales[e] * table[picks[e]]` for `offsets[i] <= e < offsets[i + 1]`."""
    out = torch.empty(len(offsets) - 1, table.shape[1], dtype=dtype, device=table.device)
    if len(out):
        grid = (len(out), triton.cdiv(table.shape[1], BLOCKS["COLUMNS"]))
        with torch.cuda.device_of(out):
            weighted_sums_kernel[grid](table.contiguous(), offsets, picks, scales, out, table.shape[1], **BLOCKS)
    return out


@triton.jit(do_not_specialize=["size"])
def dots_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    size: int,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entries = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    live = entries < size
    left = hidden + tl.load(rows + entries, live, other=0).to(tl.int64)[:, None] * WIDTH
    right = weight + tl.load(ids + entries, live, other=0).to(tl.int64)[:, None] * WIDTH
    products = tl.zeros((ENTRIES, COLUMNS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inside = live[:, None] & (columns < WIDTH)
        states = tl.load(left + columns, inside, other=0.0).to(tl.float32)
        products += states * tl.load(right + columns, inside, other=0.0).to(tl.float32)
    tl.store(out + entries, tl.sum(products, axis=1), live)


@triton.jit
def weighted_sums_kernel(
    table: tl.tensor,
    offsets: tl.tensor,
    picks: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, stop = tl.load(offsets + row), tl.load(offsets + row + 1)
    products = tl.zeros((ENTRIES, COLUMNS), tl.float32)
    while first < stop:
        entries = first + tl.arange(0, ENTRIES)
        live = entries < stop
        picked = table + tl.load(picks + entries, live, other=0).to(tl.int64)[:, None] * WIDTH
        values = tl.load(picked + columns[None, :], live[:, None] & (columns < WIDTH)[None, :], other=0.0)
        products += tl.load(scales + entries, live, other=0.0)[:, None] * values.to(tl.float32)
        first += ENTRIES
    tl.store(out + row * WIDTH + columns, tl.sum(products, axis=0).to(out.dtype.element_ty), columns < WIDTH)
