"""The optimisers, with their schedule, clipping, and a guard against values that are not finite."""

import logging
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from prime_rl.configs.trainer import OptimConfig, OptimizationConfig
from prime_rl.errors import UserError
from prime_rl.trainer.model.policy import Policy
from prime_rl.trainer.ranks import is_sharded, own_shard

logger = logging.getLogger(__name__)

CLIP_MARGIN = 1e-3  # more than torch adds to the norm before it divides

Zeros = Callable[[Tensor], Tensor]  # makes a piece of state in the shape of a weight


class Optimizer:
    def __init__(self, policy: Policy, config: OptimizationConfig, max_steps: int) -> None:
        self.policy, self.config, self.max_steps = policy, config, max_steps
        self.steps = self.skipped_steps = self.skipped_in_a_row = 0  # `steps` counts the skipped ones too
        self.is_mid_step = False  # the weights are no longer those of `steps`, and not yet those of the next
        self.schedule_start = 0  # steps that were done before the schedule began
        self.is_offloaded = config.offload_optimizer and policy.ranks.world_size == 1
        self.rules = _update_rules(policy, config.optim, _zeros_on_host if self.is_offloaded else torch.zeros_like)

    def state_of(self, master: Tensor) -> dict[str, Tensor]:
        return next((rule.state[master] for rule in self.rules.values() if master in rule.state), {})

    @torch.no_grad()
    def step(self, loss: float, lr: float | None = None, ends_step: bool = True) -> dict[str, float]:
        """Clip the gradient and apply it, unless it or the loss is not finite. `lr` replaces the schedule's."""
        step = self.steps + 1
        if lr is None:
            lr = learning_rate(self.config, step - self.schedule_start, self.max_steps - self.schedule_start)
        weights, max_norm = self.policy.master_weights.values(), self.config.optim.max_norm or math.inf
        total = get_total_norm([each.grad for each in weights if each.grad is not None])
        if (norm := total.item()) + CLIP_MARGIN > max_norm:  # or else it would multiply every gradient by 1
            clip_grads_with_norm_(weights, max_norm, total)
        if math.isfinite(loss) and math.isfinite(norm):
            for rule in self.rules.values():
                rule.param_groups[0]["lr"] = lr
                _step_from_host(rule) if self.is_offloaded else rule.step()
            self.policy.cast_master_weights()
            self.skipped_in_a_row = 0
        else:
            self._skip(step, loss, norm)
        self.steps, self.is_mid_step = self.steps + ends_step, not ends_step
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


def _zeros_on_host(like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)


def _step_from_host(rule: torch.optim.Optimizer) -> None:
    """One weight at a time, whose state goes to its device and back. The result is that of a whole step."""
    (group,) = rule.param_groups
    masters = group["params"]
    for master in masters:
        on_host, group["params"] = rule.state[master], [master]
        rule.state[master] = {
            name: each.to(master.device, non_blocking=True, copy=True) for name, each in on_host.items()
        }
        rule.step()
        for name, each in on_host.items():
            each.copy_(rule.state[master][name])
        rule.state[master] = on_host
    group["params"] = masters


def _update_rules(policy: Policy, config: OptimConfig, zeros: Zeros) -> dict[str, torch.optim.Optimizer]:
    """Make the torch optimisers, which divide the master weights among them. `Optimizer.step` sets their rate.

    Their state exists at once, so that a checkpoint can be loaded into it.
    """
    master_weights = list(policy.master_weights.values())
    if config.type == "adamw":
        return {"adamw": _adamw(master_weights, config, zeros)}
    if config.type == "sgd":
        return {"sgd": _sgd(master_weights, config, zeros)}
    if config.type == "sign_sgd":
        return {"sign_sgd": SignSGD(master_weights, config.weight_decay)}
    shapes = {master: _matrix_shape(policy.model, name, master) for name, master in policy.master_weights.items()}
    assert config.mu is not None
    muon = Muon({master: shape for master, shape in shapes.items() if shape}, config.mu, config.weight_decay, zeros)
    others = [master for master, shape in shapes.items() if not shape]
    return {"muon": muon, "adamw": _adamw(others, config, zeros)} if others else {"muon": muon}


def _adamw(master_weights: Sequence[Tensor], config: OptimConfig, zeros: Zeros) -> torch.optim.AdamW:
    assert config.betas1 is not None and config.betas2 is not None
    betas = config.betas1, config.betas2
    adamw = torch.optim.AdamW(master_weights, betas=betas, weight_decay=config.weight_decay, fused=True)
    for master in master_weights:
        adamw.state[master] = {
            "step": zeros(torch.zeros((), device=master.device)),
            "exp_avg": zeros(master),
            "exp_avg_sq": zeros(master),
        }
    return adamw


def _sgd(master_weights: Sequence[Tensor], config: OptimConfig, zeros: Zeros) -> torch.optim.SGD:
    momentum, nesterov = config.momentum or 0, bool(config.momentum and config.nesterov)
    sgd = torch.optim.SGD(master_weights, momentum=momentum, nesterov=nesterov, weight_decay=config.weight_decay)
    for master in master_weights if momentum else ():
        sgd.state[master] = {"momentum_buffer": zeros(master)}
    return sgd


class SignSGD(torch.optim.Optimizer):
    def __init__(self, master_weights: Sequence[Tensor], weight_decay: float) -> None:
        super().__init__(master_weights, {"lr": 0.0, "weight_decay": weight_decay})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for master in group["params"]:
            if master.grad is not None:
                # Subtracted with the rest, since 1 - lr * weight_decay may round to 1.
                weights = own_shard(master)
                weights.sub_(
                    own_shard(master.grad).sign().add_(weights, alpha=group["weight_decay"]), alpha=group["lr"]
                )


class Muon(torch.optim.Optimizer):
    """torch's Muon takes only whole matrices. This keeps the momentum as the master weights are, sharded and stacked.

    `shapes` has, for each master, the shape of the matrices that it consists of.
    """

    def __init__(self, shapes: dict[Tensor, tuple[int, int]], mu: float, weight_decay: float, zeros: Zeros) -> None:
        super().__init__(list(shapes), {"lr": 0.0, "mu": mu, "weight_decay": weight_decay})
        self._shapes = shapes
        for master in shapes:
            self.state[master] = {"muon_momentum": zeros(master)}

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for master in group["params"]:
            if master.grad is not None:
                momentum = self.state[master]["muon_momentum"].lerp_(master.grad, 1 - group["mu"])
                weights = own_shard(master).mul_(1 - group["lr"] * group["weight_decay"])
                weights.add_(_own_update(momentum, self._shapes[master], group["lr"]))


def _own_update(momentum: Tensor, shape: tuple[int, int], lr: float) -> Tensor:
    """Ranks split the first dimension, so each has whole experts, and only some rows of a lone matrix."""
    if momentum.ndim > 2 or not is_sharded(momentum):
        return _orthogonal_update(own_shard(momentum), shape, lr)
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert isinstance(momentum, DTensor)
    whole = _orthogonal_update(momentum.full_tensor(), shape, lr)
    return distribute_tensor(whole, momentum.device_mesh, momentum.placements, src_data_rank=None).to_local()


def _orthogonal_update(momentum: Tensor, shape: tuple[int, int], lr: float) -> Tensor:
    """What torch's Muon does to matrices of zeros, given the momentum as their gradient."""
    update = momentum.new_zeros(momentum.shape)
    matrices = list(update.view(-1, *shape))
    for matrix, gradient in zip(matrices, momentum.reshape(-1, *shape), strict=True):
        matrix.grad = gradient
    if matrices:
        torch.optim.Muon(
            matrices, lr, weight_decay=0, momentum=0, nesterov=False, adjust_lr_fn="match_rms_adamw"
        ).step()
    return update


def _matrix_shape(model: nn.Module, name: str, master: Tensor) -> tuple[int, int] | None:
    """Of the hidden layers' matrices that a weight consists of, or None if it is something else."""
    path, _, own_name = name.rpartition(".")
    module = model.get_submodule(path)
    is_head = module is model.get_output_embeddings()  # type: ignore[operator]
    if master.ndim < 2 or "bias" in own_name or is_head or isinstance(module, nn.Embedding | nn.Conv1d):
        return None
    rows, columns = master.shape[-2:]
    is_pair = own_name == "gate_up_proj" and getattr(module, "is_transposed", None) is False  # one above the other
    return (rows // 2 if is_pair else rows), columns
