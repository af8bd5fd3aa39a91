"""AdamW with a schedule, clipping, and a guard against values that are not finite."""

import logging
import math

import torch
from torch import Tensor

from prime_rl.configs.trainer import OptimizationConfig
from prime_rl.errors import UserError
from prime_rl.trainer.policy import Policy

logger = logging.getLogger(__name__)


def learning_rate(config: OptimizationConfig, step: int, max_steps: int) -> float:
    """A decay starts from the peak, and would reach zero one step after the last."""
    warmup_steps = config.scheduler.warmup_steps
    if step <= warmup_steps:
        return config.optim.lr * step / warmup_steps
    progress = (step - 1 - warmup_steps) / (max_steps - warmup_steps)
    shapes = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.optim.lr * shapes[config.scheduler.type]


class Optimizer:
    def __init__(self, policy: Policy, config: OptimizationConfig, max_steps: int) -> None:
        self.policy, self.config, self.max_steps = policy, config, max_steps
        self.skipped_steps = self.skipped_in_a_row = 0
        optim, masters = config.optim, list(policy.masters.values())
        self.adamw = torch.optim.AdamW(
            masters, betas=(optim.betas1, optim.betas2), weight_decay=optim.weight_decay, fused=True
        )
        for master in masters:  # now, not at the first update, so that a checkpoint can be saved or loaded before it
            self.adamw.state[master] = {
                "step": torch.zeros((), device=master.device),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }

    @torch.no_grad()
    def step(self, step: int, loss: float) -> dict[str, float]:
        """Apply the gradient and clear it. If it or the loss is not finite, only clear it."""
        gradients = [master.grad for master in self.policy.masters.values() if master.grad is not None]
        norm = self.policy.ranks.sum(_squared_norm(gradients)).sqrt().item()
        lr = self.adamw.param_groups[0]["lr"] = learning_rate(self.config, step, self.max_steps)
        if math.isfinite(loss) and math.isfinite(norm):
            if norm > self.config.optim.max_norm:
                torch._foreach_mul_(gradients, self.config.optim.max_norm / norm)
            self.adamw.step()
            self.policy.refresh()
            self.skipped_in_a_row = 0
        else:
            self._skip(step, loss, norm)
        self.adamw.zero_grad(set_to_none=False)
        return {"optim/lr": lr, "optim/grad_norm": norm, "optim/skipped_steps": self.skipped_steps}

    def _skip(self, step: int, loss: float, norm: float) -> None:
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row > self.config.optim.max_skipped_steps:
            raise UserError(
                f"The loss or gradient was not finite in {self.skipped_in_a_row} steps in a row, up to step {step}. "
                "Try a lower `optim.lr`. The limit is `optim.max_skipped_steps`."
            )
        self.skipped_steps += 1
        logger.warning("Step %d is skipped: its loss is %g and its gradient's norm is %g.", step, loss, norm)


def _squared_norm(gradients: list[Tensor]) -> Tensor:
    """Of this rank's shards."""
    shards = (gradient.to_local() if hasattr(gradient, "to_local") else gradient for gradient in gradients)
    return torch.stack([torch.dot(shard.flatten(), shard.flatten()) for shard in shards]).sum()
