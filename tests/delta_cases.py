"""A trainer whose steps change a few of its values."""

import torch

from prime_rl.trainer.ranks import own_shard
from prime_rl.trainer.state.broadcast import broadcast


@torch.no_grad()
def nudge(policy, seed, share=0.01):
    """Change about that share of every trained tensor's values."""
    generator = torch.Generator().manual_seed(seed)
    for weight in map(own_shard, policy.trained().values()):
        chosen = torch.rand(weight.shape, generator=generator) < share
        weight[chosen] += (0.05 * torch.randn(weight.shape, generator=generator)[chosen]).to(weight.dtype)


def publish_steps(trainer, folder, steps, **options):
    """Write a broadcast for each step, and return the last. `whole_N` beside it has the same weights in full."""
    for step in steps:
        nudge(trainer.policy, step, **options)
        trainer.broadcaster.publish(folder / f"step_{step}")
        broadcast(trainer.policy, folder / f"whole_{step}")
    return folder / f"step_{step}"
