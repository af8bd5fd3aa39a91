"""What a loss function takes and returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the orchestrator imports this package, and has no use for torch
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class LossInputs:
    """The sampled tokens of one episode, in order over all its turns. Each tensor has a row for each token.

    The exceptions are `mask_ids` and the `*_mask_logprobs`, which have one for each id of each token's mask.
    """

    trainer_logprobs: Tensor  # differentiable
    inference_logprobs: Tensor
    ref_logprobs: Tensor | None  # the starting model's; None if the run has no reference
    advantages: Tensor
    loss_mask: Tensor  # all true, since prompt and tool tokens are already left out
    entropy: Tensor | None = None  # differentiable; over the token's mask or, without replay, the vocabulary
    mask_sizes: Tensor | None = None  # None when replay is off
    fields: Mapping[str, Tensor] = field(default_factory=dict)  # one that is per mask id has `mask_sizes` rows a token
    # These are None unless `trainer.loss.needs` names them. The teacher's are also None for a source that has none.
    teacher_logprobs: Tensor | None = None
    trainer_mask_logprobs: Tensor | None = None  # differentiable
    inference_mask_logprobs: Tensor | None = None
    teacher_mask_logprobs: Tensor | None = None
    ref_mask_logprobs: Tensor | None = None
    mask_ids: Tensor | None = None  # comes with any of the four above
    token_ids: Tensor | None = None  # the sampled ids; comes with `mask_ids`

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
