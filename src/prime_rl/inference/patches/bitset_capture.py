"""Capture masks as vLLM 0.28 did: copy every row's bitset to the host, unpack them all at once, and list the ones.

Replaces: what `SamplingMaskTensors.from_logits` and `cat` build, on the GPU and on the CPU.
Why: only to be measured. It is the baseline of the published comparison that `mask_path = "bitset"` repeats.
Delete when: that comparison is no longer of interest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from vllm.v1.outputs import SamplingMaskLists

from prime_rl.inference.patches.mask_tensors import capture, sampled_rows, scheduler_lists
from prime_rl.inference.patches.sampler_hook import capture_patch, refuse_beside


class BitsetSamplingMaskTensors(NamedTuple):
    """One step's masks, in the rows of `SparseSamplingMaskTensors`."""

    counts: torch.Tensor
    packed_mask: torch.Tensor
    vocab_size: int
    rows_per_request: int = 1

    @classmethod
    def from_logits(
        cls,
        logits: torch.Tensor,
        cu_num_logits: torch.Tensor,
        num_sampled_tokens: torch.Tensor,
        max_num_kept: int,
        rows_per_request: int = 1,
    ) -> "BitsetSamplingMaskTensors":
        _, counts, bitsets = capture(logits, cu_num_logits, num_sampled_tokens, rows_per_request, width=0)
        return cls(counts, bitsets, logits.shape[1], rows_per_request)

    @classmethod
    def cat(cls, chunks: Sequence["BitsetSamplingMaskTensors"]) -> "BitsetSamplingMaskTensors":
        return chunks[0]._replace(
            counts=torch.cat([chunk.counts for chunk in chunks]),
            packed_mask=torch.cat([chunk.packed_mask for chunk in chunks]),
        )

    def to_cpu_nonblocking(self) -> "BitsetSamplingMaskTensors":
        return self._replace(
            counts=self.counts.to("cpu", non_blocking=True), packed_mask=self.packed_mask.to("cpu", non_blocking=True)
        )

    def tolists(self, num_sampled_tokens: np.ndarray | None = None) -> SamplingMaskLists:
        counts, bitsets = self.counts.cpu().numpy(), self.packed_mask.cpu().numpy()
        rows, first_rows = sampled_rows(len(counts), self.rows_per_request, num_sampled_tokens)
        if len(rows) < len(counts):
            counts, bitsets = counts[rows], bitsets[rows]
        _, ids = np.unpackbits(bitsets, axis=1, count=self.vocab_size, bitorder="little").nonzero()
        return scheduler_lists(ids, counts, first_rows)


PATCH = capture_patch("bitset_capture", "_prime_rl_uses_bitset_sampling_masks", BitsetSamplingMaskTensors)


def monkey_patch_bitset_sampling_mask() -> None:
    refuse_beside("sparse_capture")
    PATCH.apply()
