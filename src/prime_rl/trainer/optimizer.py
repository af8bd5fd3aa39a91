"""The optimiser with its schedule, clipping, and a guard against values that are not finite."""

import logging
import math

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from prime_rl.configs.trainer import OptimizationConfig
from prime_rl.errors import UserError
from prime_rl.trainer.policy import Policy
from prime_rl.trainer.update_rules import update_rules

logger = logging.getLogger(__name__)


def learning_rate(config: OptimizationConfig, step: int, max_steps: int) -> float:
    """The schedule's rate at a step, counted from 1. Past `max_steps` it stays where its decay ends."""
    scheduler, floor = config.scheduler, config.scheduler.min_lr or 0
    if step <= scheduler.warmup_steps:
        return floor + (config.optim.lr - floor) * step / scheduler.warmup_steps
    if step > max_steps:
        progress = 1.0
    elif scheduler.decay_steps is None:
        progress = (step - 1 - scheduler.warmup_steps) / (max_steps - scheduler.warmup_steps)
    else:
        decay_steps = min(scheduler.decay_steps, max_steps - scheduler.warmup_steps)
        progress = max(0, step - 1 - (max_steps - decay_steps)) / max(1, decay_steps - 1)
    shapes = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return floor + (config.optim.lr - floor) * shapes[scheduler.type]


class Optimizer:
    def __init__(self, policy: Policy, config: OptimizationConfig, max_steps: int) -> None:
        self.policy, self.config, self.max_steps = policy, config, max_steps
        self.steps = self.skipped_steps = self.skipped_in_a_row = 0  # `steps` counts the skipped ones too
        self.schedule_start = 0  # steps that were done before the schedule began
        self.rules = update_rules(policy, config.optim)

    def state_of(self, master: Tensor) -> dict[str, Tensor]:
        return next((rule.state[master] for rule in self.rules.values() if master in rule.state), {})

    @torch.no_grad()
    def step(self, loss: float, lr: float | None = None) -> dict[str, float]:
        """Clip the gradient and apply it, unless it or the loss is not finite. `lr` replaces the schedule's."""
        step = self.steps + 1
        if lr is None:
            lr = learning_rate(self.config, step - self.schedule_start, self.max_steps - self.schedule_start)
        norm = clip_grad_norm_(self.policy.master_weights.values(), self.config.optim.max_norm or math.inf).item()
        if math.isfinite(loss) and math.isfinite(norm):
            for rule in self.rules.values():
                rule.param_groups[0]["lr"] = lr
                rule.step()
            self.policy.refresh()
            self.skipped_in_a_row = 0
        else:
            self._skip(step, loss, norm)
        self.steps = step
        return {"optim/lr": lr, "optim/grad_norm": norm, "optim/skipped_steps": self.skipped_steps}

    def zero_grad(self) -> None:
        for rule in self.rules.values():
            rule.zero_grad(set_to_none=False)

    def _skip(self, step: int, loss: float, norm: float) -> None:
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row > self.config.optim.max_skipped_steps:
            raise UserError(
                f"The loss or gradient was not finite in {self.skipped_in_a_row} steps in a row, up to step {step}. "
                "Try a lower `optim.lr`. The limit is `optim.max_skipped_steps`."
            )
        self.skipped_steps += 1
        logger.warning("Step %d is skipped: its loss is %g and its gradient's norm is %g.", step, loss, norm)
