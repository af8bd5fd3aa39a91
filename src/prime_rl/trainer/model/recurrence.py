"""Gated delta layers on a prefix tree: a shared prompt is computed once, and its states go into each branch.

transformers' own convolution and delta rule do the work, so on a GPU they are the kernels of `causal-conv1d` and
`flash-linear-attention` wherever those are installed.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prime_rl.trainer.packing import Indices, MicroBatch

CONVOLUTION, DELTA_RULE = "causal_conv1d_forward", "torch_chunk_gated_delta_rule"
CHUNK = 64  # the delta rule pads to this many tokens anyway


@dataclass(frozen=True, eq=False)
class Branches:
    """The tree as runs of nodes with no fork in them."""

    parents: Indices  # of each node, and -1 for a root. One more entry makes -1 its own parent
    runs: list[range]
    waves: list[list[range]]  # each is one batch of runs of similar length, whose parents are in earlier waves

    @classmethod
    def of(cls, micro_batch: MicroBatch) -> "Branches":
        nodes = len(micro_batch.positions)
        parents = np.full(nodes + 1, -1)
        for path in micro_batch.paths:
            parents[path[1:]] = path[:-1]
        branching = np.flatnonzero(parents[1:nodes] != np.arange(nodes - 1)) + 1
        runs = [range(*bounds) for bounds in pairwise(sorted({0, nodes, *branching, *(parents[branching] + 1)}))]
        depths, waves = {-1: 0}, defaultdict(list)
        for run in runs:
            depths[run[-1]] = depth = depths[parents[run[0]]] + 1
            waves[depth, ((len(run) - 1) // CHUNK).bit_length()].append(run)
        return cls(parents, runs, [waves[key] for key in sorted(waves)])

    def with_ancestors(self, count: int) -> tuple[Indices, Indices]:
        """The nodes with `count` ancestors before each run, where -1 stands for none, and each node's place there."""
        order = []
        for run in self.runs:
            ancestors = [self.parents[run[0]]]
            while len(ancestors) < count:
                ancestors.insert(0, self.parents[ancestors[0]])
            order += [ancestors, run]
        shifts = np.repeat(np.arange(1, len(self.runs) + 1) * count, list(map(len, self.runs)))
        return np.concatenate(order), np.arange(len(shifts)) + shifts


def has_delta_rule(model: nn.Module) -> bool:
    return all(hasattr(inspect.getmodule(type(model)), name) for name in (CONVOLUTION, DELTA_RULE))


def switch_to_tree_recurrence(model: nn.Module) -> None:
    """Wrap the two functions in the model's Python module. A call without `tree_attention` is as before."""
    code = inspect.getmodule(type(model))
    for name, wrapper in ((CONVOLUTION, _convolve), (DELTA_RULE, _delta_rule)):
        if has_delta_rule(model) and not isinstance(own := getattr(code, name), partial):
            setattr(code, name, partial(wrapper, own))


def _rows(values: Tensor, nodes: Indices) -> Tensor:
    """Of `values`, [1, nodes, ...], in the shape of `nodes`. -1 gives zeros."""
    padded = torch.cat([values.new_zeros(1, *values.shape[2:]), values[0]])
    return functional.embedding(torch.from_numpy(nodes + 1).to(values.device), padded.flatten(1)).unflatten(
        -1, values.shape[2:]
    )


@torch.compiler.disable
def _convolve(
    own: Callable[..., Tensor], conv: Any, x: Tensor, *args: Any, tree_attention: Any = None, **options: Any
) -> Tensor:
    """`x` is [1, channels, nodes]."""
    if tree_attention is None:
        return own(conv, x, *args, **options)
    order, places = tree_attention.branches.with_ancestors(conv.kernel_size[0] - 1)
    spread = own(conv, _rows(x.mT, order[None]).mT, *args, **options)
    return _rows(spread.mT, places[None]).mT


@torch.compiler.disable
def _delta_rule(
    own: Callable[..., Any], *qkv: Tensor, g: Tensor, beta: Tensor, tree_attention: Any = None, **options: Any
) -> Any:
    """Padding has no decay and writes nothing, so it leaves a run's last state as it is."""
    if tree_attention is None:
        return own(*qkv, g=g, beta=beta, **options)
    branches: Branches = tree_attention.branches
    tables = [np.full((len(wave), max(map(len, wave))), -1) for wave in branches.waves]
    for table, wave in zip(tables, branches.waves, strict=True):
        for row, run in zip(table, wave, strict=True):
            row[: len(run)] = run
    order, sizes = np.concatenate([table.ravel() for table in tables]), [table.size for table in tables]
    inputs = zip(*(_rows(each, order).split(sizes) for each in (*qkv, g, beta)), strict=True)
    states: dict[int, Tensor] = {}  # after each run, by its last node
    outputs = []
    for wave, parts in zip(branches.waves, inputs, strict=True):
        *own_qkv, own_g, own_beta = (part.unflatten(0, (len(wave), -1)) for part in parts)
        parents = branches.parents[[run[0] for run in wave]]
        start = None if parents[0] < 0 else torch.stack([states[parent] for parent in parents])
        output, last = own(
            *own_qkv, g=own_g, beta=own_beta, **options | {"initial_state": start, "output_final_state": True}
        )
        states |= zip((run[-1] for run in wave), last.unbind(), strict=True)
        outputs.append(output.flatten(0, 1))
    return _rows(torch.cat(outputs)[None], order.argsort()[None, (order < 0).sum() :]), None
