"""The Triton kernels that capture a step's masks, the logprobs of their ids, and draws from their tails."""

import torch
import triton
import triton.language as tl

from prime_rl.configs.sampling import MAX_TAIL_SAMPLES
from prime_rl.inference.patches.mask_logprobs import LEAST_LOGPROB
from prime_rl.masks.layout import MAX_CAPTURED_IDS

BLOCK = 4096


# The width follows the batch's top-k, and a new value must not cause a compile in the middle of serving.
@triton.jit(do_not_specialize=["width", "rows_per_request"])
def capture_kernel(  # type: ignore[no-untyped-def]
    logits,
    first_logit_rows,
    num_sampled,
    ids,
    counts,
    bitsets,
    row_stride,
    column_stride,
    vocab_size,
    width,
    rows_per_request,
    LIST_IDS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program a row. A first pass lists the ids; a second, only if they did not fit, writes the bitset."""
    row = tl.program_id(0).to(tl.int64)
    request, slot = row // rows_per_request, row % rows_per_request
    count = tl.zeros((), tl.int32)
    if slot < tl.load(num_sampled + request):
        values = logits + (tl.load(first_logit_rows + request) + slot) * row_stride
        if LIST_IDS:
            for start in range(0, vocab_size, BLOCK):
                tokens = start + tl.arange(0, BLOCK)
                kept = _is_kept(values, tokens, column_stride, vocab_size)
                found = tl.sum(kept)
                if found > 0:  # Most blocks of a narrow mask are empty, and need no scan.
                    places = count + tl.cumsum(kept, 0) - 1
                    tl.store(ids + row * width + places, tokens, mask=(kept > 0) & (places < width))
                count += found
        if (count > width) | (width == 0):
            count = tl.zeros((), tl.int32)
            row_bytes = (vocab_size + 7) // 8
            for first_byte in range(0, row_bytes, BLOCK // 8):
                byte, bit = first_byte + tl.arange(0, BLOCK // 8), tl.arange(0, 8)[None, :]
                bits = _is_kept(values, byte[:, None] * 8 + bit, column_stride, vocab_size)
                tl.store(bitsets + row * row_bytes + byte, tl.sum(bits << bit, 1).to(tl.uint8), mask=byte < row_bytes)
                count += tl.sum(bits)
    tl.store(counts + row, count)


@triton.jit
def _is_kept(values, tokens, column_stride, vocab_size):  # type: ignore[no-untyped-def]
    """1 where a logit is finite, else 0."""
    inside = tokens < vocab_size
    logit = tl.load(values + tokens * column_stride, mask=inside).to(tl.float32)
    return (inside & (tl.abs(logit) < float("inf"))).to(tl.int32)


def fill_with_triton(
    logits: torch.Tensor,
    cu_num_logits: torch.Tensor,
    num_sampled: torch.Tensor,
    rows_per_request: int,
    ids: torch.Tensor,
    counts: torch.Tensor,
    bitsets: torch.Tensor,
) -> None:
    rows, width = ids.shape
    sizes = (*logits.stride(), logits.shape[1], width, rows_per_request)
    capture_kernel[(rows,)](logits, cu_num_logits, num_sampled, ids, counts, bitsets, *sizes, width > 0, BLOCK)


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


@triton.jit(do_not_specialize=["draws", "rows_per_request"])
def tails_kernel(  # type: ignore[no-untyped-def]
    truncated,
    logits,
    seeds,
    positions,
    first_logit_rows,
    counts,
    tail_ids,
    tail_logprobs,
    truncated_stride,
    row_stride,
    vocab_size,
    draws,
    rows_per_request,
    MAX_DRAWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program a row. In one pass, each draw moves to a block with the block's share of the tail's mass so far.

    It so ends in each block with that block's share of the whole tail, and then takes one of its ids.
    """
    row = tl.program_id(0).to(tl.int64)
    if tl.load(counts + row) > 0:
        at = tl.load(first_logit_rows + row // rows_per_request) + row % rows_per_request
        kept, values = truncated + at * truncated_stride, logits + at * row_stride
        seed = tl.randint(~tl.load(seeds + at), tl.load(positions + at).to(tl.int32))  # the token's has it uninverted
        each, columns = tl.arange(0, MAX_DRAWS), tl.arange(0, BLOCK)
        peak, total = tl.full((), -3.0e38, tl.float32), tl.zeros((), tl.float32)
        starts = tl.zeros((MAX_DRAWS,), tl.int32)
        for start in range(0, vocab_size, BLOCK):
            block = _tail_logits(kept, values, start + columns, vocab_size)
            higher = tl.maximum(peak, tl.max(block))
            mass = tl.sum(tl.exp(block - higher))
            total = total * tl.exp(peak - higher) + mass
            peak = higher
            if mass > 0:
                chances = tl.rand(seed, (start // BLOCK + 1) * MAX_DRAWS + each)
                starts = tl.where(chances * total <= mass, start, starts)
        if total > 0:
            for draw in range(draws):
                first = tl.sum(tl.where(each == draw, starts, 0))
                own = _tail_logits(kept, values, first + columns, vocab_size)
                weights = tl.exp(own - tl.max(own))
                point = tl.sum(tl.where(each == draw, tl.rand(seed, each), 0.0)) * tl.sum(weights)
                column = tl.max(tl.where((weights > 0) & (tl.cumsum(weights, 0) - weights <= point), columns, 0))
                logit = tl.max(tl.where(columns == column, own, -float("inf")))
                tl.store(tail_ids + row * draws + draw, first + column)
                tl.store(tail_logprobs + row * draws + draw, logit - peak - tl.log(total))


@triton.jit
def _tail_logits(kept, values, tokens, vocab_size):  # type: ignore[no-untyped-def]
    """-inf for each id that is in the mask, or that the request has ruled out."""
    return tl.where(
        _is_kept(kept, tokens, 1, vocab_size) > 0, -float("inf"), _kept_logits(values, tokens, 1, vocab_size)
    )


def draw_tails_with_triton(
    truncated: torch.Tensor,
    logits: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    cu_num_logits: torch.Tensor,
    rows_per_request: int,
    counts: torch.Tensor,
    ids: torch.Tensor,
    logprobs: torch.Tensor,
) -> None:
    """Rows that have no mask or no tail are left as they are."""
    truncated, logits = (each if each.stride(1) == 1 else each.contiguous() for each in (truncated, logits))
    tensors = truncated, logits, seeds.contiguous(), positions.contiguous(), cu_num_logits, counts, ids, logprobs
    sizes = truncated.stride(0), logits.stride(0), logits.shape[1], ids.shape[1], rows_per_request
    tails_kernel[(len(ids),)](*tensors, *sizes, MAX_TAIL_SAMPLES, BLOCK)
