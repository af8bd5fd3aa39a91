"""A batch as the loss sees it: one row for each sampled token."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Batch
from prime_rl.rollouts.fields import Fields, at_sampled


@dataclass(frozen=True, eq=False)
class SampledTokens:
    """What the batch says about each token."""

    ids: Tensor
    logprobs: Tensor
    temperatures: Tensor
    advantages: Tensor
    staleness: Tensor
    mask_sizes: Tensor | None  # None when replay is off
    rows: list[np.ndarray]  # of each rollout, as are the next three
    episodes: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    fields: Sequence[Fields] = ()
    masks: Sequence[SamplingMasks] = ()

    @classmethod
    def of(cls, batch: Batch, device: torch.device) -> "SampledTokens":
        rollouts = batch.rollouts
        counts = [len(rollout.logprobs) for rollout in rollouts]
        masks = [rollout.masks for rollout in rollouts if rollout.masks is not None]

        def joined(parts: list[np.ndarray], dtype: torch.dtype) -> Tensor:
            return torch.from_numpy(np.concatenate(parts or [np.empty(0)])).to(device, dtype)

        def repeated(values: list[float]) -> Tensor:
            return joined([np.repeat(values, counts)], torch.float32)

        return cls(
            ids=joined([rollout.token_ids[rollout.sampled] for rollout in rollouts], torch.int64),
            logprobs=joined([rollout.logprobs for rollout in rollouts], torch.float32),
            temperatures=repeated([rollout.temperature for rollout in rollouts]),
            advantages=repeated([rollout.advantage for rollout in rollouts]),
            staleness=repeated([batch.staleness(rollout) for rollout in rollouts]).long(),
            mask_sizes=joined([each.counts for each in masks], torch.int64) if masks else None,
            rows=np.split(np.arange(sum(counts)), np.cumsum(counts))[:-1],
            episodes=batch.episodes(),
            fields=[at_sampled(rollout.fields, rollout.sampled) for rollout in rollouts],
            masks=masks,
        )

    def rows_of(self, members: Sequence[int]) -> Tensor:
        return self._tensor(np.concatenate([self.rows[member] for member in members]))

    def masks_of(self, members: Sequence[int]) -> SamplingMasks | None:
        return SamplingMasks.concat(self.masks[member] for member in members) if self.masks else None

    def mask_ids_of(self, members: Sequence[int]) -> Tensor:
        return self._tensor(np.concatenate([self.masks[member].to_ids()[0] for member in members])).long()

    def fields_of(self, members: Sequence[int]) -> dict[str, Tensor]:
        parts = [self.fields[member] for member in members]
        return {name: self._tensor(np.concatenate([part[name] for part in parts])) for name in parts[0]}

    def episode_lengths(self, members: Sequence[int]) -> Tensor:
        """The tokens that these rollouts have of each episode that they touch, in the order of the episodes."""
        lengths = np.bincount(self.episodes[members], [len(self.rows[member]) for member in members])
        return self._tensor(lengths[lengths > 0].astype(np.int64))

    def per_token(self, values: np.ndarray) -> Tensor:
        """One value for each rollout, repeated for each of its tokens."""
        return self._tensor(np.repeat(values, [len(rows) for rows in self.rows]))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.ids.device)


@dataclass(frozen=True, eq=False)
class Scores:
    """What the trainer makes of each token. Each pass fills in its own rows."""

    losses: Tensor
    dropped: Tensor
    logprobs: Tensor
    entropy: Tensor
    measured: Tensor  # 1 for the few tokens that have the next two
    kept_mass: Tensor
    full_entropy: Tensor
