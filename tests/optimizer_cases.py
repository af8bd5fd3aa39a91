"""Optimisers that are fed made-up gradients, the same on any number of ranks."""

import torch

from prime_rl.trainer.ranks import is_sharded
from prime_rl.trainer.trainer import Trainer

LR, DECAY = 0.01, 0.1
OPTIMIZERS = {
    "adamw": {"betas1": 0.8},
    "muon": {"type": "muon", "mu": 0.9},
    "sgd": {"type": "sgd"},
    "sgd without nesterov": {"type": "sgd", "momentum": 0.5, "nesterov": False},
    "sgd without momentum": {"type": "sgd", "momentum": 0},
    "sign_sgd": {"type": "sign_sgd"},
}


def make_optimizer(folder, optim, lora=None, **settings):
    optim = {"lr": LR, "weight_decay": DECAY, "max_norm": None, **optim}
    return Trainer(folder, dtype="float32", device="cpu", lora=lora, optim=optim, **settings).optimizer


def gradients(master_weights, step):
    generator = torch.Generator().manual_seed(step)
    return {name: torch.randn(master.shape, generator=generator) for name, master in master_weights.items()}


def take_step(optimizer, step):
    from torch.distributed.tensor import distribute_tensor

    for name, whole in gradients(optimizer.policy.master_weights, step).items():
        master = optimizer.policy.master_weights[name]
        master.grad = distribute_tensor(whole, master.device_mesh, master.placements) if is_sharded(master) else whole
    optimizer.step(loss=0.0)


def stepped_optimizer(*arguments):
    optimizer = make_optimizer(*arguments)
    for step in (1, 2):
        take_step(optimizer, step)
    return optimizer


def tensors_of(optimizer):
    return {name: (master, optimizer.state_of(master)) for name, master in optimizer.policy.master_weights.items()}
