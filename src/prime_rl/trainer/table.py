"""Numbers about a rank's share of a batch, of which each pass fills in its own part."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from prime_rl.trainer.tokens import SampledTokens

Columns = Mapping[str, Tensor]  # by the names that they have in `Sequences`


class Table:
    """A column has a row for each sampled token or, if its name ends in `_mask_logprobs`, for each id of each mask."""

    def __init__(self, sampled: SampledTokens, names: Sequence[str]) -> None:
        self._sampled = sampled
        self._first_ids = np.zeros(1, np.int64)  # for each token, where its mask begins; then the end of the last
        if sampled.mask_sizes is not None and any(map(_is_per_id, names)):
            self._first_ids = np.append(0, sampled.mask_sizes.cumsum(0).cpu().numpy())
        lengths = {name: int(self._first_ids[-1]) if _is_per_id(name) else len(sampled.ids) for name in names}
        self._columns = {name: torch.zeros(length, device=sampled.ids.device) for name, length in lengths.items()}

    def read(self, members: Sequence[int], names: Iterable[str]) -> dict[str, Tensor]:
        """A copy of these rollouts' rows."""
        return {name: self._columns[name][rows] for name, rows in self._rows(members, names).items()}

    def write(self, members: Sequence[int], columns: Columns) -> None:
        for name, rows in self._rows(members, columns).items():
            self._columns[name][rows] = columns[name].detach()

    def _rows(self, members: Sequence[int], names: Iterable[str]) -> dict[str, Tensor]:
        names, tokens = list(names), self._sampled.rows_of(members)
        ids = self._ids_of(members) if any(map(_is_per_id, names)) else tokens
        return {name: ids if _is_per_id(name) else tokens for name in names}

    def _ids_of(self, members: Sequence[int]) -> Tensor:
        tokens = [rows for member in members if len(rows := self._sampled.rows[member])]
        spans = [np.arange(self._first_ids[rows[0]], self._first_ids[rows[-1] + 1]) for rows in tokens]
        return torch.from_numpy(np.concatenate(spans)).to(self._sampled.ids.device)


def _is_per_id(name: str) -> bool:
    return name.endswith("_mask_logprobs")
