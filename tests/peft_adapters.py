"""Adapters that PEFT itself makes and saves."""

import warnings

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from prime_rl.adapters import Adapter, read_adapter_config
from prime_rl.checksums import weight_checksums
from prime_rl.files.records import write_record
from prime_rl.transport.weights import ADAPTER_FILE, CHECKSUMS_FILE


def read_adapter(folder):
    return Adapter(read_adapter_config(folder), load_file(folder / ADAPTER_FILE))


def save_adapter(model, folder, seed=0, dtype=torch.float32, **settings):
    """Write a random adapter as a broadcast, and return the model that it makes, unmerged."""
    torch.manual_seed(seed)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    checksums = weight_checksums(base.named_parameters()).tensors
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **settings})
    with warnings.catch_warnings(action="ignore"):  # of Conv1D layers and tied heads
        adapted = get_peft_model(base, config, autocast_adapter_dtype=False).eval()
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    write_record(folder / CHECKSUMS_FILE, read_adapter(folder).checksums(checksums))
    return adapted.requires_grad_(False)
