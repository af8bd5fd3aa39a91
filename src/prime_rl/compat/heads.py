"""The dense head as a function. The scores now choose a head for each row."""

from torch import Tensor

from prime_rl.masks import SamplingMasks
from prime_rl.trainer.replay import full_scores, replay_scores


def dense_scores(
    hidden: Tensor, weight: Tensor, tokens: Tensor, masks: SamplingMasks | None, temperature: Tensor
) -> tuple[Tensor, Tensor]:
    if masks is None:
        return full_scores(hidden, weight, tokens, temperature)
    return replay_scores(hidden, weight, tokens, masks, temperature)
