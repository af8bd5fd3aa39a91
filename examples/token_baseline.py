"""The optimal token baseline (arXiv 2602.07078), as a custom advantage that needs `mask_logprobs`."""

import numpy as np


def energy(outcome):
    """The running sum of the squared size of each token's gradient by its logits."""
    tokens = [pair for reply in outcome.replies for pair in zip(reply.logprobs, reply.mask_logprobs, strict=True)]
    return np.cumsum([1 - 2 * np.exp(own) + np.exp(2 * mask).sum() for own, mask in tokens]).clip(min=1e-8)


def token_baseline(group):
    """At each position, the baseline is the mean reward of the rollouts that reach it, weighted by their energy."""
    weights = np.zeros((len(group), max(outcome.output_tokens for outcome in group)))
    for row, outcome in zip(weights, group, strict=True):
        row[: outcome.output_tokens] = energy(outcome)
    gaps = np.array([[own.reward - other.reward for other in group] for own in group])
    advantages = gaps @ weights / weights.sum(axis=0)
    return [row[: outcome.output_tokens] for row, outcome in zip(advantages, group, strict=True)]
