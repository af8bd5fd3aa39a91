"""The sparse and the dense head as functions. The scores now choose a head for each row."""

from torch import Tensor

from prime_rl.masks import SamplingMasks
from prime_rl.trainer.replay import full_scores, mask_mass, replay_scores


def sparse_scores(
    hidden: Tensor, weight: Tensor, tokens: Tensor, masks: SamplingMasks, temperature: Tensor
) -> tuple[Tensor, Tensor]:
    return replay_scores(hidden, weight, tokens, masks, temperature)


def dense_scores(
    hidden: Tensor, weight: Tensor, tokens: Tensor, masks: SamplingMasks | None, temperature: Tensor
) -> tuple[Tensor, Tensor]:
    if masks is None:
        return full_scores(hidden, weight, tokens, temperature)
    return replay_scores(hidden, weight, tokens, masks, temperature)


def dense_mass(hidden: Tensor, weight: Tensor, masks: SamplingMasks, temperature: Tensor) -> tuple[Tensor, Tensor]:
    return mask_mass(hidden, weight, masks, temperature)
