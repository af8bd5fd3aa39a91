"""Keep each request's likeliest few ids, whatever min-p, top-k and top-p would leave of them.

Replaces: the order of truncation in vLLM's samplers, in a step where any request asks for this. All three cuts are
then made where vLLM makes the first, and the likeliest ids are put back before the token is drawn. So its logprob and
its mask both come from the widened distribution.
Why: a mask of one id gives no gradient, so a token that has become that likely can never be unlearnt.
Delete when: vLLM's `SamplingParams` has `min_tokens_to_keep`.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

from prime_rl.inference.patches.patching import Patch
from prime_rl.inference.patches.sampler_hook import by_slot, to_device
from prime_rl.inference.patches.settings import min_tokens_to_keep

_GPU_STATES = "vllm.v1.worker.gpu.sample.states:SamplingStates"
_CPU_STATES = "vllm.v1.worker.cpu.sampler:CPUSamplingStates"


def _kept_by_slot(states: Any) -> np.ndarray:
    """0 for a request that asks for nothing: if the likeliest ids are tied, putting one back could widen its mask."""
    return by_slot(states, "_min_tokens_to_keep", states.max_num_reqs)


def _add_request(original: Callable[..., bool], self: Any, req_idx: int, sampling_params: SamplingParams) -> bool:
    least = min_tokens_to_keep(sampling_params)
    _kept_by_slot(self)[req_idx] = min(least, self.vocab_size) if least > 1 else 0
    return original(self, req_idx, sampling_params)


def _apply_min_p(
    original: Callable[..., None],
    self: Any,
    logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    idx_mapping_np: np.ndarray,
) -> None:
    if not (most := int(_kept_by_slot(self)[idx_mapping_np].max(initial=0))):
        return original(self, logits, expanded_idx_mapping, idx_mapping_np)
    values, ids = logits.topk(most)
    original(self, logits, expanded_idx_mapping, idx_mapping_np)
    limits = inspect.unwrap(type(self).get_top_k_top_p)(self, expanded_idx_mapping, idx_mapping_np)
    logits.copy_(apply_top_k_top_p(logits, *limits))  # which mostly works in place, and then nothing is copied
    least = to_device(_kept_by_slot(self), logits.device)[expanded_idx_mapping]
    put_back = torch.arange(most, device=logits.device) < least[:, None]
    logits.scatter_(1, ids, values.where(put_back, logits.gather(1, ids)))


def _get_top_k_top_p(
    original: Callable[..., Any], self: Any, expanded_idx_mapping: Any, idx_mapping_np: np.ndarray
) -> Any:
    if _kept_by_slot(self)[idx_mapping_np].any():
        return None, None  # they have been applied, and would cut again what was put back
    return original(self, expanded_idx_mapping, idx_mapping_np)


PATCH = Patch(
    name="min_tokens_to_keep",
    marker="_prime_rl_keeps_min_tokens",
    wrappers={
        f"{states}.{name}": wrapper
        for states in (_GPU_STATES, _CPU_STATES)
        for name, wrapper in (
            ("add_request", _add_request),
            ("apply_min_p", _apply_min_p),
            ("get_top_k_top_p", _get_top_k_top_p),
        )
    },
    relies_on=[
        f"{_GPU_STATES}.apply_top_k_top_p",
        f"{_CPU_STATES}.apply_top_k_top_p",
        "vllm.v1.worker.gpu.sample.sampler:Sampler.apply_sampling_params",
        "vllm.v1.worker.gpu.sample.sampler:Sampler.sample",
        "vllm.v1.worker.cpu.sampler:CPUSampler.apply_sampling_params",
        "vllm.v1.worker.cpu.sampler:CPUSampler.sample",
    ],
)
