"""Carry each mask id's logprob from the sampler to the API process, for the requests that ask for them.

Replaces: nothing. vLLM's `SamplingMaskLists` has no place for logprobs, but its scheduler only slices the array of ids
and sends it on. So in a step where any request asks, that array holds `SCORED_ID` records, and `MaskBuffer` parts them.
Why: a mask with its probabilities is the whole distribution that a token was drawn from. vLLM's top logprobs would
cost a Python object for each id, and need a bound.
Delete when: vLLM returns logprobs with its masks.
"""

import numpy as np

from prime_rl.inference.patches.patching import Patch

SCORED_ID = np.dtype([("id", "<i4"), ("logprob", "<f2")], align=True)
LEAST_LOGPROB = float(np.finfo(np.float16).min)  # a lower one is raised to this, and is a probability of 0 either way


def scored_ids(ids: np.ndarray, logprobs: np.ndarray) -> np.ndarray:
    """`SCORED_ID` records, each viewed as a uint64, since vLLM sends only arrays of plain numbers between processes."""
    records = np.zeros(len(ids), SCORED_ID)
    records["id"], records["logprob"] = ids, logprobs
    return records.view(np.uint64)


def is_scored(ids: np.ndarray) -> bool:
    return ids.dtype == np.uint64


PATCH = Patch(
    name="mask_logprobs",
    marker="_prime_rl_carries_mask_logprobs",
    wrappers={},
    relies_on=[
        "vllm.v1.outputs:SamplingMaskLists.slice_request",
        "vllm.v1.serial_utils:MsgpackEncoder._encode_ndarray",
        "vllm.v1.serial_utils:MsgpackDecoder._decode_ndarray",
    ],
)
