"""Patches that keep vLLM's masks sparse, streamed and bounded, and its routes exact. Importing them changes nothing."""

import os

from prime_rl.inference.patches import held_outputs, mask_logprobs, min_tokens_to_keep, tail_draws
from prime_rl.inference.patches.bitset_capture import monkey_patch_bitset_sampling_mask
from prime_rl.inference.patches.mask_tensors import SparseSamplingMaskTensors
from prime_rl.inference.patches.patching import PatchError, active_patches
from prime_rl.inference.patches.per_request_masks import monkey_patch_per_request_masks
from prime_rl.inference.patches.settings import mask_path, wants_mask
from prime_rl.inference.patches.sparse_capture import monkey_patch_bounded_sampling_mask
from prime_rl.inference.patches.streaming import monkey_patch_streaming_sampling_mask

__all__ = [
    "PatchError",
    "SparseSamplingMaskTensors",
    "active_patches",
    "apply_shared_vllm_patches",
    "monkey_patch_bounded_sampling_mask",
    "monkey_patch_streaming_sampling_mask",
    "wants_mask",
]


def apply_shared_vllm_patches() -> None:
    """Apply the patches that the environment selects. Call it in every vLLM process; twice does no harm."""
    if os.environ.get("PRIME_RL_ROUTED_EXPERTS") == "1":
        from prime_rl.inference.patches import routed_experts

        routed_experts.PATCH.apply()
    match mask_path():
        case "stock":
            return
        case "sparse":
            monkey_patch_bounded_sampling_mask()
        case "bitset":
            monkey_patch_bitset_sampling_mask()
    monkey_patch_streaming_sampling_mask()
    monkey_patch_per_request_masks()
    # The rest count on `packed_masks`, which has come with streaming, to check what each request asks of them.
    min_tokens_to_keep.PATCH.apply()
    held_outputs.PATCH.apply()
    if mask_path() == "sparse":
        mask_logprobs.PATCH.apply()
        tail_draws.PATCH.apply()
