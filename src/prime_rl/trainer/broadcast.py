"""New weights for the servers."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from prime_rl.checksums import weight_checksums
from prime_rl.files.records import write_record
from prime_rl.models.folder import apply_umask
from prime_rl.trainer.export import correct_tie_flag, gather_weights, publishing_tensors
from prime_rl.trainer.policy import Policy
from prime_rl.transport.weights import CHECKSUMS_FILE

Send = Callable[[Path, Iterable[tuple[str, Tensor]]], None]


def broadcast(policy: Policy, destination: Path, send: Send | None = None) -> None:
    """Publish the weights in the compute dtype: as files with their checksums, or through `send`."""
    device = policy.ranks.device if send else torch.device("cpu")
    tensors = gather_weights(policy, dict(policy.model.named_parameters()), policy.dtype, device)
    with policy.ranks.together():
        if not policy.ranks.first:
            return
        stored = revert_weight_conversion(policy.model, tensors)  # the names and layout of the model's own files
        if send:
            send(destination, stored.items())
            return
        config = copy.deepcopy(policy.model.config)
        config.dtype = policy.dtype
        correct_tie_flag(config, policy.model)
        with publishing_tensors(destination) as scratch:
            config.save_pretrained(scratch)
            contiguous = {name: tensor.contiguous() for name, tensor in stored.items()}
            save_file(contiguous, scratch / "model.safetensors", {"format": "pt"})
            apply_umask(scratch)
            write_record(scratch / CHECKSUMS_FILE, weight_checksums(contiguous.items()))
