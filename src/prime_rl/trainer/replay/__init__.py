"""Output heads that score sampled tokens without forming a tokens x vocabulary tensor."""

from prime_rl.trainer.replay.scores import (
    full_kl,
    full_scores,
    log_kept_mass,
    mask_logprobs,
    mask_mass,
    replay_logprobs,
    replay_scores,
    top_ids,
)

__all__ = [
    "full_kl",
    "full_scores",
    "log_kept_mass",
    "mask_logprobs",
    "mask_mass",
    "replay_logprobs",
    "replay_scores",
    "top_ids",
]
