"""`torch.compile` for the decoder layers. They share their code, so depth adds little to the time that it takes."""

import os
import shutil

import torch
from transformers import AttentionInterface, PreTrainedModel

from prime_rl.errors import UserError
from prime_rl.trainer.loading import decoder_layers
from prime_rl.trainer.probe import TREE_ATTENTION


def compile_layers(model: PreTrainedModel, device: torch.device) -> None:
    """For any number of tokens. Tree attention stays outside: each pack is another tree, and would compile again."""
    if not (layers := decoder_layers(model)):
        raise UserError(f"{type(model).__name__} does not support `compile`.")
    variable, usual = ("CXX", ["g++"]) if device.type == "cpu" else ("CC", ["gcc", "clang"])
    names = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, names)):
        raise UserError(
            f"`compile` needs the compiler {' or '.join(names)}. Install it, or name another in {variable}."
        )
    if attention := AttentionInterface().get(TREE_ATTENTION):
        AttentionInterface.register(TREE_ATTENTION, torch.compiler.disable(attention))
    for layer in layers:
        layer.forward = torch.compile(layer.forward, dynamic=True)
