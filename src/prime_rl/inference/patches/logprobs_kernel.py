"""The Triton kernel that gives the ids of `capture_kernel`'s masks their logprobs."""

import torch
import triton
import triton.language as tl

from prime_rl.inference.patches.capture_kernel import BLOCK
from prime_rl.inference.patches.mask_logprobs import LEAST_LOGPROB
from prime_rl.masks.layout import MAX_CAPTURED_IDS


@triton.jit(do_not_specialize=["width", "rows_per_request"])
def logprobs_kernel(  # type: ignore[no-untyped-def]
    logits,
    first_logit_rows,
    ids,
    counts,
    logprobs,
    row_stride,
    column_stride,
    vocab_size,
    width,
    rows_per_request,
    LEAST: tl.constexpr,
    MAX_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program a row. A row whose ids are listed reads only their logits. Any other takes two passes over all."""
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + row)
    if count > 0:
        values = logits + (tl.load(first_logit_rows + row // rows_per_request) + row % rows_per_request) * row_stride
        output = logprobs + row * vocab_size
        if count <= width:
            listed = tl.arange(0, MAX_WIDTH)
            own_ids = tl.load(ids + row * width + listed, mask=listed < count, other=vocab_size)
            own = _kept_logits(values, own_ids, column_stride, vocab_size)
            own -= tl.max(own)
            own -= tl.log(tl.sum(tl.exp(own)))
            tl.store(output + listed, tl.maximum(own, LEAST).to(tl.float16), mask=listed < count)
        else:
            peak = tl.full((), -3.0e38, tl.float32)  # finite, so that a block with no kept logit adds 0 and not NaN
            total = tl.zeros((), tl.float32)
            for start in range(0, vocab_size, BLOCK):
                block = _kept_logits(values, start + tl.arange(0, BLOCK), column_stride, vocab_size)
                higher = tl.maximum(peak, tl.max(block))
                total = total * tl.exp(peak - higher) + tl.sum(tl.exp(block - higher))
                peak = higher
            written = tl.zeros((), tl.int32)
            for start in range(0, vocab_size, BLOCK):
                block = _kept_logits(values, start + tl.arange(0, BLOCK), column_stride, vocab_size)
                kept = (block > -float("inf")).to(tl.int32)
                normalised = tl.maximum(block - peak - tl.log(total), LEAST)
                tl.store(output + written + tl.cumsum(kept, 0) - 1, normalised.to(tl.float16), mask=kept > 0)
                written += tl.sum(kept)


@triton.jit
def _kept_logits(values, tokens, column_stride, vocab_size):  # type: ignore[no-untyped-def]
    """In float32, and -inf for each id that is not in the mask."""
    inside = tokens < vocab_size
    logit = tl.load(values + tokens * column_stride, mask=inside).to(tl.float32)
    return tl.where(inside & (tl.abs(logit) < float("inf")), logit, -float("inf"))


def fill_logprobs_with_triton(
    logits: torch.Tensor,
    cu_num_logits: torch.Tensor,
    rows_per_request: int,
    ids: torch.Tensor,
    counts: torch.Tensor,
    logprobs: torch.Tensor,
) -> None:
    rows, width = ids.shape
    sizes = (*logits.stride(), logits.shape[1], width, rows_per_request)
    logprobs_kernel[(rows,)](
        logits, cu_num_logits, ids, counts, logprobs, *sizes, LEAST_LOGPROB, MAX_CAPTURED_IDS, BLOCK
    )
