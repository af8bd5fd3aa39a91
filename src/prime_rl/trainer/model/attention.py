"""Attention in which a token sees only its own sequence: in tiles on a CPU, and by FlexAttention on a GPU.

A long prefix is read in place, and the backward pass keeps only what it keeps for plain causal attention.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from prime_rl.trainer.model.recurrence import Branches
from prime_rl.trainer.packing import Indices, MicroBatch


@dataclass(frozen=True, eq=False)
class Visibility:
    """Nodes are in depth-first order, so those that descend from a node follow it without a gap.

    A query sees a key if it is that node or descends from it, and is fewer than `window` positions further on.
    """

    ends: Indices  # for each node, the first one after it that does not descend from it
    positions: Indices
    window: int

    @classmethod
    def of(cls, micro_batch: MicroBatch, window: int | None = None) -> "Visibility":
        ends, size = np.empty_like(micro_batch.positions), 0
        for path in micro_batch.paths or [np.arange(len(ends))]:
            ends[path] = size = max(size, path[-1] + 1)
        return cls(ends, micro_batch.positions, min(window or len(ends), len(ends)))

    def table(self, queries: slice, keys: Indices) -> np.ndarray:
        """[queries, keys], true where the one sees the other."""
        query = np.arange(queries.start, queries.stop)[:, None]
        near = self.positions[query] < self.positions[keys] + self.window
        return (keys <= query) & (query < self.ends[keys]) & near


MIN_QUERIES = 40  # short stretches share a tile until it has as many: more waste products, and fewer cost calls
MAX_GATHERED_KEYS = 128
MAX_MASKED_STRETCH = 256  # a longer one needs no table of who sees whom. A sliding window cuts stretches to this size


@dataclass(frozen=True)
class Tile:
    """Each of its queries sees at least one of its keys."""

    queries: slice
    keys: slice | Tensor
    bias: Tensor | None = None  # 0 where a query sees a key, else -inf
    causal: bool = False
    first: bool = False  # no earlier tile has these queries

    @property
    def pairs(self) -> int:
        """Those that the kernel multiplies."""
        queries = self.queries.stop - self.queries.start
        keys = self.keys.stop - self.keys.start if isinstance(self.keys, slice) else len(self.keys)
        return queries * (keys + 1) // 2 if self.causal else queries * keys


def cut_into_tiles(visibility: Visibility) -> list[Tile]:
    """Cut the pairs in which a query sees a key into rectangles for the CPU's kernel, with each pair in exactly one.

    A long stretch of keys is read in place, by all its descendants at once. A tile has a fixed cost for each query, so
    short stretches get none of their own: the few keys that they hold are gathered into their descendants' tiles.
    """
    gathered = np.zeros(len(visibility.ends), bool)
    starts: list[int] = []
    below: list[Tile] = []

    def gathered_ancestors(node: int) -> Indices:
        return np.flatnonzero(gathered[:node] & (visibility.ends[:node] > node))

    closed = True
    for start, stop in _stretches(visibility):
        is_leaf = visibility.ends[start] == stop
        in_place = not is_leaf and len(gathered_ancestors(start)) + stop - start > MAX_GATHERED_KEYS
        if closed or in_place or stop - start > MAX_MASKED_STRETCH:
            starts.append(start)
        closed = in_place or stop - starts[-1] >= MIN_QUERIES or stop - start > MAX_MASKED_STRETCH
        gathered[start:stop] = not in_place
        if in_place:
            below += _descendants(visibility, start, stop)
    blocks = pairwise([*starts, len(visibility.ends)])
    return [
        tile for start, stop in blocks for tile in _block(visibility, start, stop, gathered_ancestors(start))
    ] + below


def _stretches(visibility: Visibility) -> Iterator[tuple[int, int]]:
    """The runs of nodes that have no fork in them."""
    nodes = len(visibility.ends)
    longest = MAX_MASKED_STRETCH if visibility.positions.max() >= visibility.window else nodes
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(visibility.ends)) + 1).tolist(), nodes]):
        yield from pairwise([*range(start, stop, longest), stop])


def _block(visibility: Visibility, start: int, stop: int, ancestors: Indices) -> list[Tile]:
    """What these consecutive nodes see of each other, and of the ancestors that are gathered."""
    queries = slice(start, stop)
    ancestors = ancestors[visibility.positions[queries].min() < visibility.positions[ancestors] + visibility.window]
    causal = (visibility.ends[queries] == visibility.ends[start]).all() and stop - start <= visibility.window
    if causal and not len(ancestors):
        return [Tile(queries, queries, causal=True, first=True)]
    if causal and stop - start > MAX_MASKED_STRETCH and visibility.positions[stop - 1] < visibility.window:
        return [Tile(queries, queries, causal=True, first=True), Tile(queries, torch.from_numpy(ancestors))]
    keys = np.append(ancestors, np.arange(start, stop))
    return [Tile(queries, torch.from_numpy(keys), _bias(visibility, queries, keys), first=True)]


def _descendants(visibility: Visibility, start: int, stop: int) -> Iterator[Tile]:
    """The later nodes that see this stretch. They see all of it, but for those at the edge of the window."""
    oldest_seen = visibility.positions[stop : visibility.ends[start]] - visibility.window + 1
    sees_all, sees_some = (oldest_seen <= visibility.positions[node] for node in (start, stop - 1))
    changes = np.flatnonzero(np.diff(sees_all) | np.diff(sees_some)) + 1
    for first, last in pairwise([0, *changes.tolist(), len(oldest_seen)]):
        queries = slice(stop + first, stop + last)
        if sees_some[first]:
            bias = None if sees_all[first] else _bias(visibility, queries, np.arange(start, stop))
            yield Tile(queries, slice(start, stop), bias)


def _bias(visibility: Visibility, queries: slice, keys: Indices) -> Tensor:
    return torch.where(torch.from_numpy(visibility.table(queries, keys)), 0.0, -torch.inf)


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
    """One call of torch's fused kernel for each tile. Tensors are [nodes, heads, width], and sums at least float32.

    The kernel also gives each query's log of its sum of weights, by which the tiles' outputs are mixed. Given the mixed
    output and sum, its backward pass gives a tile's exact share of the gradient.
    """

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


BLOCK_NODES = 128
MIN_BLOCKS = 2  # the compiler would make a kernel of its own for a size of 1
MIN_WIDTH = 16  # of a product in Triton
SMALL_TILES = {
    **{"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32, "fwd_num_stages": 1, "bwd_num_stages": 1},
    **{f"bwd_BLOCK_{side}": 16 for side in ("M1", "N1", "M2", "N2")},
}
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
            kernel_options=SMALL_TILES if _is_short_of_shared_memory(query) else None,
        )
    return output.transpose(1, 2)[:, : query.shape[2], :, : value.shape[-1]]


def _is_short_of_shared_memory(query: Tensor) -> bool:
    """torch's own tiles for wide heads need up to 150 KB, and GPUs such as the RTX 4090 and the L40 have 99."""
    if query.is_cpu or query.shape[-1] * query.element_size() <= 256:
        return False
    properties: Any = torch.cuda.get_device_properties(query.device)
    return properties.shared_memory_per_block_optin < 2**17


def _filled(states: Tensor, nodes: int) -> Tensor:
    """To whole blocks and one memory layout, so that one compiled kernel serves every micro-batch."""
    padding = 0, max(0, MIN_WIDTH - states.shape[-1]), 0, 0, 0, nodes - states.shape[2]
    return functional.pad(states.transpose(1, 2), padding).contiguous().transpose(1, 2)


@cache
def _kernel() -> Callable[..., Tensor]:
    """With `fullgraph`, a failure to compile is an error. Uncompiled, it would make the whole table of scores."""
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


@dataclass(frozen=True)
class Window:
    """What a layer with a sliding window gets in place of its mask. A token sees `size` tokens, itself among them."""

    size: int


@dataclass(frozen=True, eq=False)
class TreeAttention:
    """The attention of one micro-batch. Its layers share one plan for each window size."""

    micro_batch: MicroBatch
    plans: dict[int | None, Any] = field(default_factory=dict)

    @cached_property
    def branches(self) -> Branches:
        return Branches.of(self.micro_batch)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None) -> Tensor:
        """Takes [1, heads, nodes, width] and gives [1, nodes, heads, width]."""
        if window not in self.plans:
            visibility = Visibility.of(self.micro_batch, window)
            self.plans[window] = cut_into_tiles(visibility) if query.is_cpu else block_mask(visibility, query.device)
        return (tiled_attend if query.is_cpu else flex_attend)(query, key, value, self.plans[window], scale)


def window_as_mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Window | None:
    """A mask function for transformers. In some models only the mask tells a layer its window."""
    if use_vmap:  # set where a model lays a pattern of its own over the causal one
        raise NotImplementedError("its attention takes a mask of its own")
    return Window(local_size) if local_size else None


@torch.compiler.disable  # each micro-batch is another tree, for which a compiled layer would compile again
def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    tree_attention: TreeAttention | None = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """An attention function for transformers."""
    extras = [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]
    if extras or not isinstance(attention_mask, Window | None) or tree_attention is None:
        raise NotImplementedError(f"its attention takes {' and '.join(extras) or 'a mask of its own'}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return tree_attention(query, key, value, scale, attention_mask.size if attention_mask else None), None
