"""Each optimiser and schedule, against torch's own."""

from functools import partial

import pytest
import torch
from pydantic import ValidationError
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR

from prime_rl.configs.shared import CheckpointConfig
from prime_rl.configs.trainer import OptimizationConfig
from prime_rl.errors import UserError
from prime_rl.trainer.optimizer import learning_rate
from prime_rl.trainer.state.checkpoint import load_checkpoint, save_checkpoint
from tests.lora_cases import LORA
from tests.optimizer_cases import DECAY, LR, OPTIMIZERS, gradients, make_optimizer, take_step, tensors_of
from tests.routing_cases import save_experts
from tests.sft_cases import SMALL_MODEL


class SignSGD(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad = weight.grad.sign()
        super().step()


MUON = partial(torch.optim.Muon, momentum=0.9, nesterov=False, adjust_lr_fn="match_rms_adamw")
REFERENCES = {
    "adamw": partial(torch.optim.AdamW, betas=(0.8, 0.999)),
    "muon": partial(torch.optim.AdamW, betas=(0.9, 0.95)),  # for all but the matrices
    "sgd": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    "sgd without nesterov": partial(torch.optim.SGD, momentum=0.5),
    "sgd without momentum": torch.optim.SGD,
    "sign_sgd": SignSGD,
}


def as_in_the_files(tensors):
    """There, each expert has a gate, an up and a down matrix of its own."""
    apart = {}
    for name, tensor in tensors.items():
        matrices = [tensor] if tensor.ndim < 3 else list(tensor)
        if "gate_up" in name:
            matrices = [half for matrix in matrices for half in matrix.chunk(2)]
        apart |= {f"{name}.{index}": matrix.clone() for index, matrix in enumerate(matrices)}
    return apart


def assert_steps_as_torch(kind, optimizer):
    master_weights = optimizer.policy.master_weights
    plain = as_in_the_files(master_weights)
    matrices = [name for name in plain if kind == "muon" and ".layers." in name and plain[name].ndim == 2]
    groups = {MUON: matrices, REFERENCES[kind]: [name for name in plain if name not in matrices]}
    rules = [rule([plain[name] for name in names], LR, weight_decay=DECAY) for rule, names in groups.items() if names]
    for step in (1, 2, 3):
        take_step(optimizer, step)
        for name, gradient in as_in_the_files(gradients(master_weights, step)).items():
            plain[name].grad = gradient
        for rule in rules:
            rule.step()
    torch.testing.assert_close(as_in_the_files(master_weights), plain, rtol=0, atol=1e-6)


@pytest.mark.parametrize("lora", [None, LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimiser_steps_as_torchs_own_and_goes_on_exactly_from_a_checkpoint(kind, lora, tmp_path):
    optimizer, resumed = (make_optimizer(SMALL_MODEL, OPTIMIZERS[kind], lora) for _ in range(2))
    assert_steps_as_torch(kind, optimizer)
    save_checkpoint(optimizer, tmp_path / "saved")
    load_checkpoint(resumed, tmp_path / "saved")
    for each in (optimizer, resumed):
        take_step(each, 4)
    torch.testing.assert_close(tensors_of(resumed), tensors_of(optimizer), rtol=0, atol=0)


def test_muon_takes_each_matrix_of_each_expert_alone(tmp_path):
    assert_steps_as_torch("muon", make_optimizer(save_experts(tmp_path), OPTIMIZERS["muon"]))


@pytest.mark.parametrize("kind", ["muon", "sgd", "sign_sgd"])
def test_another_optimisers_checkpoint_is_refused_unless_its_state_is_skipped(kind, tmp_path):
    take_step(adamw := make_optimizer(SMALL_MODEL, {}), 1)
    save_checkpoint(adamw, tmp_path / "saved")
    other = make_optimizer(SMALL_MODEL, OPTIMIZERS[kind])
    with pytest.raises(UserError, match=r"another optimiser.*skip-optimizer"):
        load_checkpoint(other, tmp_path / "saved")
    load_checkpoint(other, tmp_path / "saved", CheckpointConfig(skip_optimizer=True))
    torch.testing.assert_close(other.policy.master_weights, adamw.policy.master_weights, rtol=0, atol=0)
    assert not any(moment.any() for _, state in tensors_of(other).values() for moment in state.values())


def test_a_learning_rate_of_zero_leaves_the_weights():
    optimizer = make_optimizer(SMALL_MODEL, {"type": "muon", "lr": 0})
    before = as_in_the_files(optimizer.policy.master_weights)
    take_step(optimizer, 1)
    torch.testing.assert_close(as_in_the_files(optimizer.policy.master_weights), before, rtol=0, atol=0)


def torch_rates(schedule, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    scheduler, rates = schedule(optimizer), []
    for _ in range(steps):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return rates


def linear(steps):
    return partial(LinearLR, start_factor=1, end_factor=0.25, total_iters=steps)


@pytest.mark.parametrize(
    ("settings", "held", "decay"),
    [
        ({"type": "cosine"}, 0, partial(CosineAnnealingLR, T_max=7, eta_min=0.5)),
        ({"type": "linear"}, 0, linear(7)),
        ({"type": "linear", "decay_steps": 4}, 3, linear(3)),
        ({"type": "linear", "decay_steps": 99}, 0, linear(6)),
        ({"type": "linear", "decay_steps": 0}, 7, linear(1)),
    ],
)
def test_a_schedule_rises_from_its_floor_and_falls_as_torchs_own(settings, held, decay):
    config = OptimizationConfig(optim={"lr": 2}, scheduler={"warmup_steps": 3, "min_lr": 0.5, **settings})
    expected = [1, 1.5, 2, *[2] * held, *torch_rates(decay, 7 - held)]
    assert [learning_rate(config, step, 10) for step in range(1, 11)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optim": {"mu": 0.9}}, "which is for muon"),
        ({"optim": {"type": "sgd", "betas1": 0.9}}, "which is for adamw, muon"),
        ({"scheduler": {"type": "cosine", "decay_steps": 3}}, "which is for linear"),
        ({"scheduler": {"type": "cosine", "min_lr": 1}}, "above optim.lr"),
    ],
)
def test_a_key_that_would_do_nothing_or_harm_is_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        OptimizationConfig(**settings)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_on_the_host_gives_the_same_steps_and_checkpoints(name, tmp_path):
    plain, offloaded, resumed = (
        make_optimizer(SMALL_MODEL, OPTIMIZERS[name], offload_optimizer=at > 0) for at in range(3)
    )
    for optimizer in (plain, offloaded):
        take_step(optimizer, 1)
    save_checkpoint(offloaded, tmp_path / "step_1")
    load_checkpoint(resumed, tmp_path / "step_1")
    for optimizer in (plain, offloaded, resumed):
        take_step(optimizer, 2)
        torch.testing.assert_close(tensors_of(optimizer), tensors_of(plain), atol=0, rtol=0)
