"""Cutting masks into parts, so that the memory of a head does not grow with their number or their width."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from prime_rl.masks import SamplingMasks
from prime_rl.masks.layout import max_listed_ids
from prime_rl.trainer.replay.dense import DenseHead
from prime_rl.trainer.replay.sparse import SparseHead

PART_IDS = 1 << 20  # each takes up to 100 bytes while its part is worked on
SPARSE_ROWS, DENSE_ROWS = 8192, 2048
KEPT_IDS = 1 << 24  # up to this many logprobs wait for the backward pass, at 4 bytes each

Head = SparseHead | DenseHead


class Parts:
    """The rows that need a head. A single id needs none: it has logprob 0 whatever the weights are.

    A row that is kept as a bitset holds over 1/32 of the vocabulary, which is also about where a matrix product
    overtakes separate dot products. With no masks, all rows are one dense part.
    """

    def __init__(self, count: int, masks: SamplingMasks | None, dtype: torch.dtype) -> None:
        self.masks, dense = masks, partial(DenseHead, dtype=dtype)
        self._parts: list[tuple[Callable[..., Head], np.ndarray]]
        if masks is None:
            self._parts = [(dense, np.arange(count))]
            return
        is_wide = masks.counts > max_listed_ids(masks.vocab_size)
        narrow, wide = np.flatnonzero(~is_wide & (masks.counts > 1)), np.flatnonzero(is_wide)
        sizes = masks.counts[narrow]
        sparse = partial(SparseHead, keeps=bool(sizes.sum() <= KEPT_IDS))
        self._parts = [(sparse, narrow[span]) for span in id_spans(sizes, SPARSE_ROWS)]
        self._parts += [(dense, wide[start : start + DENSE_ROWS]) for start in range(0, len(wide), DENSE_ROWS)]

    def heads(self, hidden: Tensor, weight: Tensor, temperature: Tensor) -> Iterator[tuple[Tensor, Head]]:
        """Each part's rows, and a head that is made anew from a copy of them."""
        for head, picked in self._parts:
            rows = torch.from_numpy(picked).to(hidden.device)
            masks = None if self.masks is None else self.masks.take(picked)
            yield rows, head(hidden.index_select(0, rows), weight, masks, temperature[rows])


def id_spans(counts: np.ndarray, most_rows: int | None = None) -> list[slice]:
    """Runs of rows with about `PART_IDS` ids each, or fewer."""
    counts = counts if most_rows is None else counts.clip(min=PART_IDS // most_rows)
    runs = (counts.cumsum(dtype=np.int64) - counts) // PART_IDS
    return [slice(*bounds) for bounds in pairwise([*np.flatnonzero(np.diff(runs, prepend=-1)).tolist(), len(counts)])]
