"""A user's loss, in the shape of a built-in one, and its trial before a run."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from prime_rl.algorithm import LossInputs, LossOutputs
from prime_rl.algorithm.distributions import normalize
from prime_rl.algorithm.losses import Losses, Sequences, logprob_gradient
from prime_rl.configs.loss import LossConfig
from prime_rl.configs.loss_inputs import LOSS_INPUTS, Axis
from prime_rl.errors import UserError
from prime_rl.rollouts.fields import FIELDS
from prime_rl.tasks.functions import UserFunction

LossFunction = Callable[..., LossOutputs]


class CustomLoss:
    """Calls the function once for each episode, and gathers its metrics."""

    def __init__(self, config: LossConfig, function: LossFunction | None = None) -> None:
        self.function = UserFunction("loss", function or config.import_path or "", config.kwargs or {})
        self.metrics: dict[str, list[Tensor]] = defaultdict(list)

    def __call__(self, inputs: Sequences) -> Losses:
        """An episode's loss is shared evenly among its tokens."""
        losses = torch.stack([self._one(sequence, logged=not inputs.hypothetical) for sequence in inputs.split()])
        return inputs.per_token(losses / inputs.lengths), ~inputs.loss_mask

    def _one(self, inputs: LossInputs, *, logged: bool) -> Tensor:
        outputs, device = self.function(inputs), inputs.advantages.device
        if not isinstance(outputs, LossOutputs):
            raise self.function.wrong_result(outputs, "a `LossOutputs`")
        if not isinstance(outputs.loss, Tensor) or outputs.loss.ndim:
            raise self.function.wrong_result(outputs.loss, "as `loss` a scalar tensor, the sum over the tokens")
        if not isinstance(outputs.metrics, Mapping):
            raise self.function.wrong_result(outputs.metrics, "as `metrics` a dict from names to tensors")
        for name, value in outputs.metrics.items():
            if not isinstance(name, str) or name in ("", "mean"):
                raise self.function.fault(f"can't name a metric {name!r}: it needs a string, and `loss/mean` is taken")
            if not isinstance(value, Tensor | Real):
                raise self.function.wrong_result(value, f"as the metric `{name}` a tensor or a number")
            if logged:
                self.metrics[name].append(torch.as_tensor(value).detach().to(device, torch.float64).flatten())
        return outputs.loss.to(device, torch.float32)


def try_loss(config: LossConfig, replay: bool = True) -> None:
    """Load a custom loss and run it on two made-up episodes, so that a mistake shows before any server starts."""
    if config.type != "custom":
        return
    try_centering(config)
    loss, inputs = CustomLoss(config), _made_up_inputs(config, replay)
    try:
        losses, _ = loss(inputs)
    except UserError as error:  # only a server can say what shape a field has
        if isinstance(cause := error.__cause__, KeyError) and any(name in FIELDS for name in map(str, cause.args)):
            return
        raise
    if not losses.requires_grad:
        raise loss.function.fault("has no gradient: compute it from `inputs.trainer_logprobs`, without detaching")
    with loss.function.blamed():
        losses.sum().backward()


def try_centering(config: LossConfig, function: LossFunction | None = None) -> None:
    """Refuse to centre a custom loss in which a token's gradient depends on the rest of its episode.

    Centering hands the function every id of every mask as if it were a token, which only a token-level loss allows.
    """
    if config.type != "custom" or not config.score_centering:
        return
    loss, inputs = CustomLoss(config, function), _made_up_inputs(config, replay=True)
    per_id = [name for name, declared in LOSS_INPUTS.items() if declared.axis is Axis.MASK_ID]
    inputs = replace(inputs, **dict.fromkeys(per_id))  # type: ignore[arg-type]
    for gap in (1e-3, 0.1, 0.6, 3.0, -0.1, -0.6, -3.0):  # a rule about whole episodes may act only on some ratios
        shifted = replace(inputs, inference_logprobs=inputs.trainer_logprobs.detach() - gap * torch.linspace(0.2, 1, 8))
        alone = replace(shifted, lengths=torch.ones(8, dtype=torch.int64))
        in_episodes, by_themselves = (logprob_gradient(lambda draws: loss(draws)[0], each) for each in (shifted, alone))
        if not torch.allclose(in_episodes, by_themselves, rtol=1e-4, atol=1e-7):
            raise loss.function.fault(
                "can't be used with `score_centering`, because a token's gradient depends on the rest of its episode. "
                "Make it a sum with one term for each token, or centre it yourself with `trainer.loss.needs`"
            )


def _made_up_inputs(config: LossConfig, replay: bool) -> Sequences:
    """Two episodes. Whatever the loss asks for is some logprob, of a token or of each id of its mask."""
    lengths, sizes, logprobs = torch.tensor([5, 3]), torch.arange(10, 2, -1), torch.linspace(-2, -0.1, 8)
    mask_ids = torch.cat([torch.arange(size) for size in sizes.tolist()])
    values = {
        "trainer_logprobs": logprobs,
        "inference_logprobs": logprobs + torch.linspace(-1e-4, 1e-4, 8),
        "advantages": torch.tensor([0.5, -0.5]).repeat_interleave(lengths),
        "loss_mask": torch.ones(8, dtype=torch.bool),
        "entropy": torch.linspace(1, 0.3, 8),
        "mask_sizes": sizes if replay else None,
        "mask_ids": mask_ids,
        "token_ids": torch.zeros_like(sizes),
    }
    inputs: dict[str, Any] = {}
    for shift, (name, declared) in enumerate(config.inputs.items()):
        some = normalize((mask_ids + shift).sin(), sizes) if declared.axis is Axis.MASK_ID else logprobs - 0.1
        inputs[name] = values.get(name, some)
        if declared.has_gradient:
            inputs[name] = inputs[name].clone().requires_grad_()
    return Sequences(**inputs, lengths=lengths)
