"""`torch.compile` for the decoder layers. They share their code, so depth adds little to the time that it takes."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from prime_rl.errors import UserError
from prime_rl.trainer.loading import decoder_layers


def compile_layers(model: PreTrainedModel, device: torch.device) -> None:
    """For any number of tokens. Attention over a micro-batch keeps itself outside."""
    if not (layers := decoder_layers(model)):
        raise UserError(f"{type(model).__name__} does not support `compile`.")
    variable, usual = ("CXX", ["g++"]) if device.type == "cpu" else ("CC", ["gcc", "clang"])
    names = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, names)):
        raise UserError(
            f"`compile` needs the compiler {' or '.join(names)}. Install it, or name another in {variable}."
        )
    # A layer has a version with and without gradients, and for each kind of attention. Past the limit it runs eagerly.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    for layer in layers:
        layer.forward = partial(_without_gradients, layer, torch.compile(layer.forward, dynamic=True))


def _without_gradients(layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch compiles nothing that reads a bfloat16 weight with a float32 `.grad`, so those are put aside meanwhile."""
    gradients = {weight: weight.grad for weight in layer.parameters() if weight.grad is not None}
    try:
        for weight in gradients:
            weight.grad = None
        return forward(*args, **kwargs)
    finally:
        for weight, gradient in gradients.items():
            weight.grad = gradient
