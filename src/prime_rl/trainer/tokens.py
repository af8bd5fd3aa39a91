"""Rollouts as the heads and the loss see them: one row for each sampled token."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from prime_rl.algorithm.distributions import normalize
from prime_rl.configs.loss_inputs import Axis
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Rollout
from prime_rl.rollouts.fields import at_sampled


class SampledTokens:
    """What the batch says about these rollouts' sampled tokens, end to end. It serves as the sampler's head."""

    def __init__(self, rollouts: Sequence[Rollout], device: torch.device) -> None:
        self.rollouts, self.device = rollouts, device
        self.counts = [len(rollout.logprobs) for rollout in rollouts]
        self.ids = self._joined(lambda rollout: rollout.token_ids[rollout.sampled]).long()
        self.logprobs = self._joined(lambda rollout: rollout.logprobs).float()
        self.advantages = self._joined(lambda rollout: rollout.advantages).float()
        self.temperatures = self.per_token([rollout.temperature for rollout in rollouts]).float()
        self.loss_mask = torch.ones_like(self.ids, dtype=torch.bool)
        masks = [rollout.masks for rollout in rollouts if rollout.masks is not None]
        self.masks = SamplingMasks.concat(masks) if masks else None

    @property
    def kept(self) -> SamplingMasks:
        """The masks, where replay is known to be on."""
        assert self.masks is not None
        return self.masks

    @cached_property
    def sizes(self) -> Tensor:
        return self.sizes_of(self.kept)

    @property
    def mask_sizes(self) -> Tensor | None:
        return None if self.masks is None else self.sizes

    @property
    def mask_ids(self) -> Tensor:
        return self.tensor(self.kept.to_ids()[0]).long()

    @cached_property
    def places(self) -> Tensor:
        """Where each sampled id is among the ids of all the masks."""
        ids, counts = self.kept.to_ids()
        return self.tensor(np.flatnonzero(ids == self.ids.cpu().numpy().repeat(counts)))

    @cached_property
    def fields(self) -> dict[str, Tensor]:
        parts = [at_sampled(rollout.fields, rollout.sampled) for rollout in self.rollouts]
        return {name: self.tensor(np.concatenate([part[name] for part in parts])) for name in parts[0]}

    @cached_property
    def mask_logprobs(self) -> Tensor:
        """The sampler's. They were rounded to 16 bits, so they no longer sum to 1, and the lowest may be infinite."""
        return normalize(self.fields["mask_logprobs"].clamp(min=torch.finfo(torch.float16).min), self.sizes)

    def sizes_of(self, masks: SamplingMasks) -> Tensor:
        return self.tensor(masks.counts).long()

    def per_token(self, values: ArrayLike) -> Tensor:
        """One value for each rollout, repeated for each of its tokens."""
        return self.tensor(np.repeat(values, self.counts))

    def by_rollout(self, values: Tensor, axis: Axis = Axis.TOKEN) -> tuple[Tensor, ...]:
        """Split `values` into each rollout's rows."""
        if axis is Axis.TOKEN:
            return values.split(self.counts)
        return values.split([int(sizes.sum()) for sizes in np.split(self.kept.counts, np.cumsum(self.counts)[:-1])])

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _joined(self, rows: Callable[[Rollout], np.ndarray]) -> Tensor:
        return self.tensor(np.concatenate([rows(rollout) for rollout in self.rollouts]))
