"""Which nodes of a micro-batch see which."""

from dataclasses import dataclass

import numpy as np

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
