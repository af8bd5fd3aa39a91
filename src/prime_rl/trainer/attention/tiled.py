"""A micro-batch's attention on a CPU: one call of torch's fused kernel for each tile.

The kernel also gives each query's log of its sum of weights, by which the tiles' outputs are mixed. Given the mixed
output and sum, its backward pass gives a tile's exact share of the gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from prime_rl.trainer.attention.tiles import Tile

# On a tile with fewer pairs, the float32 kernel is faster than the bfloat16 one.
BFLOAT16_FORWARD_PAIRS, BFLOAT16_BACKWARD_PAIRS = 2**15, 2**19

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def tiled_attend(query: Tensor, key: Tensor, value: Tensor, tiles: list[Tile], scale: float) -> Tensor:
    """Takes [1, heads, nodes, width] and gives [1, nodes, heads, width]."""
    width = max(query.shape[-1], value.shape[-1])  # the kernel takes one width, and latent attention has two
    states = (_by_node(each, width) for each in (query, key, value))
    return _TiledAttention.apply(*states, tiles, scale)[None, ..., : value.shape[-1]]


def _by_node(states: Tensor, width: int) -> Tensor:
    states = states.squeeze(0).transpose(0, 1)
    if states.shape[-1] == width and states.stride(-1) == 1:
        return states
    return functional.pad(states, (0, width - states.shape[-1])).contiguous()


class _TiledAttention(torch.autograd.Function):
    """Its tensors are [nodes, heads, width], and its sums are kept in at least float32."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[Tile], scale: float) -> Tensor:
        output = query.new_empty(query.shape, dtype=torch.promote_types(query.dtype, torch.float32))
        log_sums = output.new_empty(query.shape[:2])
        for tile in tiles:
            dtype = output.dtype if tile.pairs < BFLOAT16_FORWARD_PAIRS else query.dtype
            states = _read(query, tile.queries, dtype), *(_read(each, tile.keys, dtype) for each in (key, value))
            part, log_sum = map(_written, _forward(*states, **_options(tile, dtype), scale=scale))
            mixed, mixed_log_sum = output[tile.queries], log_sums[tile.queries]
            if tile.first:
                mixed.copy_(part)
                mixed_log_sum.copy_(log_sum)
            else:
                mixed.lerp_(part.to(mixed.dtype), (log_sum - mixed_log_sum).sigmoid_()[..., None])
                torch.logaddexp(mixed_log_sum, log_sum, out=mixed_log_sum)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.tiles, ctx.scale = tiles, scale
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        totals = [log_sums.new_zeros(states.shape) for states in (query, key, value)]
        for tile in ctx.tiles:
            dtype = log_sums.dtype if tile.pairs < BFLOAT16_BACKWARD_PAIRS else query.dtype
            gradient, q, out = (_read(each, tile.queries, dtype) for each in (upstream, query, output))
            k, v = (_read(each, tile.keys, dtype) for each in (key, value))
            log_sum = _read(log_sums, tile.queries, log_sums.dtype)
            parts = _backward(gradient, q, k, v, out, log_sum, **_options(tile, dtype), scale=ctx.scale)
            for total, nodes, part in zip(totals, (tile.queries, tile.keys, tile.keys), parts, strict=True):
                if isinstance(nodes, slice):
                    total[nodes].add_(_written(part))
                else:
                    total.index_add_(0, nodes, _written(part).to(total.dtype))
        return *(total.to(query.dtype) for total in totals), None, None


def _read(states: Tensor, nodes: slice | Tensor, dtype: torch.dtype) -> Tensor:
    """In the kernel's form, [1, heads, nodes, ...]."""
    rows = states[nodes] if isinstance(nodes, slice) else states.index_select(0, nodes)
    return rows.to(dtype).transpose(0, 1)[None]


def _written(result: Tensor) -> Tensor:
    return result[0].transpose(0, 1)


def _options(tile: Tile, dtype: torch.dtype) -> dict[str, Any]:
    return {"dropout_p": 0.0, "is_causal": tile.causal, "attn_mask": None if tile.bias is None else tile.bias.to(dtype)}
