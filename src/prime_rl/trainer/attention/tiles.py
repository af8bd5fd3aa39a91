"""Cut a micro-batch's pairs of queries and keys into rectangles, for the CPU's kernel.

A long stretch of keys is read in place, by all its descendants at once. A tile has a fixed cost for each query, so
short stretches get none of their own: the few keys that they hold are gathered into their descendants' tiles.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from prime_rl.trainer.attention.sight import Visibility
from prime_rl.trainer.packing import Indices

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
    """Each pair in which the query sees the key is counted in exactly one."""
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
