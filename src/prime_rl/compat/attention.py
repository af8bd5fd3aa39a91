"""Released names of `trainer.attention` that have been retired: attention by blocks that each copy their prefix."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prime_rl.trainer.packing import Pack

BLOCK_TOKENS = {"cpu": 48, "cuda": 512}  # larger blocks waste products on hidden pairs; smaller ones cost more calls
LONG_BRANCH_TOKENS = 512  # from here a branch is a block by itself, and needs no table of who sees whom


@dataclass(frozen=True)
class Blocks:
    """How the attention layers cut up one pack."""

    query_counts: list[int]
    key_counts: list[int]
    key_nodes: Tensor  # the keys of all blocks, end to end
    biases: list[Tensor | None]  # 0 where a query sees a key, else -inf. None: the block is plainly causal


def cut_into_blocks(pack: Pack, device: torch.device, dtype: torch.dtype) -> Blocks:
    paths = pack.paths or [np.arange(len(pack.token_ids))]
    subtree_end = np.empty(len(pack.token_ids), np.int64)
    starts: list[int] = []
    ancestors, size, after_long = [], 0, True
    for path in paths:
        added = int(path[-1]) + 1 - size
        long = added >= LONG_BRANCH_TOKENS
        if added > 0:
            if long or after_long or size - starts[-1] >= BLOCK_TOKENS[device.type]:
                starts.append(size)
                ancestors.append(path[:-added])
            size, after_long = size + added, long
        subtree_end[path] = size

    queries = [np.arange(start, stop) for start, stop in pairwise([*starts, size])]
    keys = [np.concatenate(parts) for parts in zip(ancestors, queries, strict=True)]
    biases: list[Tensor | None] = []
    for query, key in zip(queries, keys, strict=True):
        one_branch = pack.positions[query[-1]] == len(key) - 1
        if one_branch and (len(query) >= LONG_BRANCH_TOKENS or len(query) == len(key)):
            biases.append(None)
        else:
            sees = (key <= query[:, None]) & (query[:, None] < subtree_end[key])
            biases.append(torch.where(torch.from_numpy(sees), 0.0, -torch.inf).to(device, dtype))
    key_nodes = torch.from_numpy(np.concatenate(keys)).to(device)
    return Blocks([len(query) for query in queries], [len(key) for key in keys], key_nodes, biases)


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    blocks: Blocks | None = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """An attention function for transformers. Takes [1, heads, nodes, width] and gives [1, nodes, heads, width]."""
    extras = [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]
    if extras or attention_mask is not None or blocks is None:
        raise NotImplementedError(f"its attention takes {' and '.join(extras) or 'a mask of its own'}")
    queries = query.transpose(1, 2).split(blocks.query_counts, dim=1)
    keys, values = (
        states.squeeze(0).transpose(0, 1).index_select(0, blocks.key_nodes)[None].split(blocks.key_counts, dim=1)
        for states in (key, value)
    )
    outputs = [_attend(*block, scaling) for block in zip(queries, keys, values, blocks.biases, strict=True)]
    return torch.cat(outputs, dim=1), None


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None) -> Tensor:
    ancestors = key.shape[1] - query.shape[1] if bias is None else 0
    query = functional.pad(query, (0, 0, 0, 0, ancestors, 0))  # `is_causal` pairs the first query with the first key
    key, value = (states.repeat_interleave(query.shape[2] // key.shape[2], dim=2) for states in (key, value))
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    output = functional.scaled_dot_product_attention(query, key, value, bias, is_causal=bias is None, scale=scale)
    return output.transpose(1, 2)[:, ancestors:]
