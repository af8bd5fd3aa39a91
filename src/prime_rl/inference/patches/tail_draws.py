"""Draw ids from outside each mask, and carry them to the API process, for the requests that ask for them.

Replaces: nothing. vLLM truncates the logits in place, so in a step where any request asks, its GPU sampler keeps a copy
from just before. The draws then travel behind their mask's ids, and `MaskBuffer` parts them.
Why: with a few draws and their probabilities, the trainer can estimate the mass outside a mask without a dense head.
Delete when: vLLM returns such draws with its masks.
"""

from collections.abc import Callable
from typing import Any

import torch

from prime_rl.inference.patches.patching import Patch
from prime_rl.inference.patches.sampler_hook import current_batch

_SAMPLER = "vllm.v1.worker.gpu.sample.sampler:Sampler"
_STATES = "vllm.v1.worker.gpu.sample.states:SamplingStates"


def _apply_sampling_params(
    original: Callable[..., torch.Tensor],
    self: Any,
    logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    idx_mapping: torch.Tensor,
    idx_mapping_np: Any,
    pos: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    if (batch := current_batch.get()) is not None and batch.draws.any():
        batch.seeds, batch.positions = self.sampling_states.seeds.gpu[expanded_idx_mapping], pos
        batch.untruncated = logits  # unless they are processed, in which case `_apply_min_p` comes next
    return original(self, logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, *args, **kwargs)


def _apply_min_p(original: Callable[..., None], self: Any, logits: torch.Tensor, *args: Any) -> None:
    """Bans, penalties and the temperature come before this, and all truncation with it or after it."""
    if (batch := current_batch.get()) is not None and batch.draws.any():
        batch.untruncated = logits.clone()
    original(self, logits, *args)


PATCH = Patch(
    name="tail_draws",
    marker="_prime_rl_draws_from_tails",
    wrappers={f"{_SAMPLER}.apply_sampling_params": _apply_sampling_params, f"{_STATES}.apply_min_p": _apply_min_p},
    relies_on=["vllm.v1.outputs:SamplingMaskLists.slice_request"],
)
