"""Pack sequences as prefix trees, so that what they begin with in common is computed once.

A causal model's state at a token depends only on the tokens before it. Sequences that share a system message, a
prompt or the start of an answer can therefore share those tokens, with the same values and the same gradient.
Under routing replay the state also depends on the experts that those tokens took, so their routes must agree too.
"""

from bisect import bisect_left
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class ExpertRoutes:
    """The experts that the nodes of one micro-batch must take, in the layers that have a router."""

    experts: Tensor  # [nodes, routers, top-k], each route in rising order
    overruled: Tensor  # [nodes, routers]. Set where a router would have chosen other experts

    @classmethod
    def of(cls, experts: np.ndarray, device: torch.device) -> "ExpertRoutes":
        overruled = torch.zeros(experts.shape[:2], dtype=torch.bool, device=device)
        return cls(torch.from_numpy(experts).to(device).long(), overruled)


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """The input of one forward pass: the nodes of a prefix tree, depth first."""

    token_ids: Indices
    positions: Indices
    members: list[int]  # the sequences in it, by their place in the batch
    paths: list[Indices]  # for each member, the node of each of its tokens
    routes: ExpertRoutes | None = None  # None: the model chooses its own experts

    def nodes(self, members: Sequence[int], chosen: Sequence[NDArray[np.bool_]]) -> Indices:
        """The nodes of these members' tokens that are flagged in `chosen`, which has an entry for each sequence."""
        paths = dict(zip(self.members, self.paths, strict=True))
        return np.concatenate([np.empty(0, np.int64), *(paths[member][chosen[member]] for member in members)])

    def at_nodes(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """A row for each node, from `values`, which has a row for each token of each sequence of the batch."""
        first = values[self.members[0]]
        rows = np.empty((len(self.token_ids), *first.shape[1:]), first.dtype)
        for member, path in zip(self.members, self.paths, strict=True):
            rows[path] = values[member][: len(path)]
        return rows

    def only(self, members: Container[int]) -> "MicroBatch":
        """The part of the tree that these sequences pass through."""
        paths = {member: path for member, path in zip(self.members, self.paths, strict=True) if member in members}
        if len(paths) in (0, len(self.members)):
            return self if paths else IDLE
        nodes = np.unique(np.concatenate(list(paths.values())))
        renumbered = [nodes.searchsorted(path) for path in paths.values()]
        return MicroBatch(self.token_ids[nodes], self.positions[nodes], list(paths), renumbered)


# Ranks run their micro-batches together, so one with nothing left to do runs this.
IDLE = MicroBatch(np.zeros(1, np.int64), np.zeros(1, np.int64), [], [])


def pack_sequences(
    sequences: Sequence[np.ndarray],
    max_tokens: int,
    routes: Sequence[np.ndarray] | None = None,
    stretch: float = 0,
) -> list[MicroBatch]:
    """The fewest micro-batches that hold the sequences, of about the same size.

    A micro-batch has at most `max_tokens` nodes, unless it holds one sequence that is longer. It may also grow to
    `stretch` times its longest sequence, but only by sequences of which it already holds at least half. A `max_tokens`
    of 0 gives each sequence a micro-batch to itself.

    `routes` has a row for each token of each sequence. With it, two tokens are one node only if their rows are equal.
    """
    keys = {at: _keys(ids, None if routes is None else routes[at]) for at, ids in enumerate(sequences) if len(ids)}
    order = sorted(keys, key=lambda index: keys[index].tobytes())
    lengths = [len(sequences[index]) for index in order]
    shared = [0, *(_common_prefix(keys[a], keys[b]) for a, b in pairwise(order))]

    stretch = stretch if max_tokens else 0
    cut_at = partial(_cut, lengths, shared, max_tokens, stretch)
    largest = max(max_tokens, int(stretch * max(lengths, default=0)))
    fewest = len(cut_at(largest))
    cuts = cut_at(bisect_left(range(largest), True, key=lambda size: len(cut_at(size)) <= fewest))
    cuts.sort(key=lambda cut: -lengths[cut[0]] - sum(lengths[i] - shared[i] for i in cut[1:]))
    return [_tree(sequences, [order[i] for i in cut], [shared[i] for i in cut]) for cut in cuts]


def _keys(ids: np.ndarray, routes: np.ndarray | None) -> np.ndarray:
    """For each token, all that must agree for it to be shared, as one value whose bytes sort as its id does."""
    keys = ids.astype(">u4")
    if routes is None:
        return keys
    rows = np.hstack(
        [np.frombuffer(part.tobytes(), np.uint8).reshape(len(ids), -1) for part in (keys, routes[: len(ids)])]
    )
    return rows.view(f"V{rows.shape[1]}")[:, 0]


def _common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _cut(lengths: list[int], shared: list[int], max_tokens: int, stretch: float, even_size: int) -> list[list[int]]:
    """Fill micro-batches in order. Stopping each at `even_size` leaves work for the last ones."""
    cuts: list[list[int]] = []
    size = longest = 0
    for index, length in enumerate(lengths):
        added = length - shared[index]
        longest = max(longest, length)
        room = min(max_tokens, even_size)
        if stretch and shared[index] >= added:
            room = max(room, longest, min(int(stretch * longest), even_size))
        if cuts and (added == 0 or size + added <= room):
            cuts[-1].append(index)
            size += added
        else:
            cuts.append([index])
            size = longest = length
    return cuts


def _tree(sequences: Sequence[np.ndarray], members: list[int], shared: list[int]) -> MicroBatch:
    token_ids, positions, paths = [], [], []
    path, size = np.empty(0, np.int64), 0
    for member, common in zip(members, [0, *shared[1:]], strict=True):
        own = sequences[member][common:]
        path = np.concatenate([path[:common], np.arange(size, size + len(own))])
        size += len(own)
        token_ids.append(own)
        positions.append(np.arange(common, len(path)))
        paths.append(path)
    return MicroBatch(np.concatenate(token_ids).astype(np.int64), np.concatenate(positions), members, paths)
