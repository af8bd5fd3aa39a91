"""Distributions over masks.

The masks of many tokens lie end to end, so a tensor of logprobs has an element for each id of each mask, and `sizes`
says how many ids each token has. Sums are taken in float64, since a mask can hold the whole vocabulary.
"""

import torch
from torch import Tensor


def mask_sums(values: Tensor, sizes: Tensor) -> Tensor:
    """For each token, the sum of `values` over its mask."""
    return _reduce(values.double(), "sum", sizes).to(values.dtype)


def per_id(values: Tensor, sizes: Tensor) -> Tensor:
    """One value for each token, repeated for each id of its mask."""
    return values.repeat_interleave(sizes, dim=0)


def normalize(logits: Tensor, sizes: Tensor, temperature: Tensor | None = None) -> Tensor:
    """The float32 log-softmax within each mask. `temperature` has a value for each token."""
    logits = logits.double() if temperature is None else logits.double() / per_id(temperature, sizes)
    logits = logits - per_id(_reduce(logits.detach(), "max", sizes), sizes)
    return (logits - per_id(mask_sums(logits.exp(), sizes).log(), sizes)).float()


def entropy(log_p: Tensor, sizes: Tensor) -> Tensor:
    return -mask_sums(log_p.exp() * log_p, sizes)


def _reduce(values: Tensor, how: str, sizes: Tensor) -> Tensor:
    return torch.segment_reduce(values, how, lengths=sizes, unsafe=True) if len(sizes) else values
