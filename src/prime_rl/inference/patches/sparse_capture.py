"""Copy masks to the host as ids, and a bitset only for a row that overflows.

Replaces: what `SamplingMaskTensors.from_logits` and `cat` build, on the GPU and on the CPU. The scheduler gets the
same `SamplingMaskLists` as before.
Why: vLLM builds a bitset of the vocabulary for every row and copies it to the host at every step, though it reads
only those of rows wider than top-k.
Delete when: vLLM leaves unread bitsets on the device, and can skip a request's mask.
"""

from prime_rl.inference.patches.mask_tensors import SparseSamplingMaskTensors
from prime_rl.inference.patches.sampler_hook import capture_patch, refuse_beside

PATCH = capture_patch("sparse_capture", "_prime_rl_uses_sparse_sampling_masks", SparseSamplingMaskTensors)


def monkey_patch_bounded_sampling_mask() -> None:
    """Make vLLM's samplers capture masks as `SparseSamplingMaskTensors`."""
    refuse_beside("bitset_capture")
    PATCH.apply()
