"""New weights for the servers."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from prime_rl.adapter_info import AdapterInfo
from prime_rl.adapters import Adapter, read_adapter_config
from prime_rl.checksums import weight_checksums
from prime_rl.files.records import write_record
from prime_rl.models.folder import apply_umask
from prime_rl.trainer.export import correct_tie_flag, gather_weights, peft_names, publishing_tensors, write_adapter
from prime_rl.trainer.policy import Policy
from prime_rl.transport.weights import CHECKSUMS_FILE, TensorChecksum

Send = Callable[..., None]  # a `WeightSender` that has its `wait`


def broadcast(policy: Policy, destination: Path, send: Send | None = None) -> None:
    """Publish the trained weights in the compute dtype: as files with their checksums, or through `send`."""
    device = policy.ranks.device if send else torch.device("cpu")
    tensors = gather_weights(policy, policy.trained(), policy.dtype, device)
    with policy.ranks.together():
        if not policy.ranks.first:
            return
        if policy.lora:
            broadcast_adapter(policy.lora.info, peft_names(tensors), policy.lora.base_checksums, destination, send)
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


def broadcast_adapter(
    info: AdapterInfo,
    tensors: dict[str, Tensor],
    base: Mapping[str, TensorChecksum],
    destination: Path,
    send: Send | None = None,
) -> None:
    def describe(folder: Path) -> None:
        info.write(folder)
        write_record(folder / CHECKSUMS_FILE, Adapter(read_adapter_config(folder), tensors).checksums(base))

    if send:
        send(destination, tensors.items(), describe=describe)
        return
    with publishing_tensors(destination) as scratch:
        write_adapter(info, tensors, scratch)
        describe(scratch)
