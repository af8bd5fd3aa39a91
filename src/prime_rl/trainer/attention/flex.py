"""A micro-batch's attention on a GPU: one FlexAttention kernel, which skips the blocks in which no query sees a key."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from prime_rl.trainer.attention.sight import Visibility

BLOCK_NODES = 128
MIN_BLOCKS = 2  # the compiler would make a kernel of its own for a size of 1
MIN_WIDTH = 16  # of a product in Triton
MAX_KERNELS = 64  # each model's head sizes need one with gradients and one without. The compiler's own limit is 8


def block_mask(visibility: Visibility, device: torch.device) -> BlockMask:
    """From each block's extremes, with no table of pairs. The last block is filled with nodes that see themselves."""
    nodes = len(visibility.ends)
    size = max(MIN_BLOCKS, -(-nodes // BLOCK_NODES)) * BLOCK_NODES
    ends = np.append(visibility.ends, np.arange(nodes, size) + 1)
    positions = np.pad(visibility.positions, (0, size - nodes), "edge")
    end, position, horizon = (
        torch.tensor(each, dtype=torch.int32, device=device)
        for each in (ends, positions, positions + visibility.window)
    )

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < end[key]) & (position[query] < horizon[key])

    # Rows are blocks of queries, and columns are blocks of keys.
    first = torch.arange(0, size, BLOCK_NODES, device=device)
    (least_end, most_end), (least, most) = (each.view(-1, BLOCK_NODES).aminmax(dim=1) for each in (end, position))
    start = first[:, None]
    some = (first <= start) & (start < most_end) & (least[:, None] < most + visibility.window)
    every = (first < start) & (start + BLOCK_NODES <= least_end) & (most[:, None] < least + visibility.window)
    return BlockMask.from_kv_blocks(*_listed(some & ~every), *_listed(every), BLOCK_SIZE=BLOCK_NODES, mask_mod=sees)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many of its blocks are set, and the columns with those first."""
    blocks = blocks.int()[None, None]
    return blocks.sum(dim=-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()


def flex_attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float) -> Tensor:
    """Takes [1, heads, nodes, width] and gives [1, nodes, heads, width]."""
    with torch.compiler.config.patch(recompile_limit=MAX_KERNELS):  # type: ignore[attr-defined]
        output = _kernel()(
            *(_filled(states, mask.seq_lengths[0]) for states in (query, key, value)),
            block_mask=mask,
            scale=scale,
            enable_gqa=True,
        )
    return output.transpose(1, 2)[:, : query.shape[2], :, : value.shape[-1]]


def _filled(states: Tensor, nodes: int) -> Tensor:
    """To whole blocks and one memory layout, so that one compiled kernel serves every micro-batch."""
    padding = 0, max(0, MIN_WIDTH - states.shape[-1]), 0, 0, 0, nodes - states.shape[2]
    return functional.pad(states.transpose(1, 2), padding).contiguous().transpose(1, 2)


@cache
def _kernel() -> Callable[..., Tensor]:
    """With `fullgraph`, a failure to compile is an error. Uncompiled, it would make the whole table of scores."""
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
