"""Output heads that score sampled tokens without forming a tokens x vocabulary tensor."""

from prime_rl.trainer.replay.scores import full_scores, mask_mass, replay_logprobs, replay_scores

__all__ = ["full_scores", "mask_mass", "replay_logprobs", "replay_scores"]
