"""What a loss function takes and returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from prime_rl.configs.loss_inputs import DeclaredInputs

if TYPE_CHECKING:  # the orchestrator imports this package, and has no use for torch
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class LossInputs(DeclaredInputs):
    """The sampled tokens of one episode, in order over all its turns. `DeclaredInputs` lists the fields."""

    @property
    def log_ratio(self) -> Tensor:
        return self.trainer_logprobs - self.inference_logprobs

    def mask_sums(self, values: Tensor) -> Tensor:
        """From a value for each id of each mask to each token's sum."""
        from prime_rl.algorithm.distributions import mask_sums

        return mask_sums(values, self._sizes())

    def per_id(self, values: Tensor) -> Tensor:
        """From a value for each token to that value for each id of its mask."""
        return values.repeat_interleave(self._sizes(), dim=0)

    def _sizes(self) -> Tensor:
        if self.mask_sizes is None:
            raise ValueError("there are no masks, since replay is off")
        return self.mask_sizes


@dataclass(frozen=True, eq=False)
class LossOutputs:
    loss: Tensor  # a scalar: the sum over the episode's tokens
    metrics: Mapping[str, Tensor | float] = field(default_factory=dict)  # each is averaged over the batch
