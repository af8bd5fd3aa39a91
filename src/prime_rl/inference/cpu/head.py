"""vLLM's `head_dtype = float32` for a bfloat16 model, without a float32 product.

vLLM's own would widen the whole weight at every step, and oneDNN's packed product can only round its sums. But a
logit's rounding matters in proportion to its probability. So the packed product finds each row's hundred or so
largest logits, and only those are computed again.
"""

from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from prime_rl.inference.cpu.layers import rows_of
from prime_rl.inference.cpu.vectors import (
    LANES,
    any_positive,
    at_least,
    largest,
    load,
    maximum,
    minimum,
    splat,
    store,
    total,
)
from prime_rl.jit import as_array, kernel, parallel, to_float

EXACT_LOGITS = 2 * LANES  # a row has at least this many, and about four times as many on average
_LOGITS_PER_THREAD = 1 << 17


def float32_logits(
    rounded: torch.Tensor, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, vocab_size: int
) -> torch.Tensor:
    """`rounded`, which is `hidden @ weight.T + bias`, with its largest logits exact. Past `vocab_size` is padding."""
    out, bias = torch.empty(rounded.shape, dtype=torch.float32), weight.new_empty(0) if bias is None else bias
    arrays = rows_of(rounded), rows_of(hidden), rows_of(weight), as_array(bias), rows_of(out)
    parallel(_refine, len(arrays[0]), *arrays, min(vocab_size, len(weight)), grain=_LOGITS_PER_THREAD // len(weight))
    return out


@kernel
def _refine(start: int, stop: int, rounded: Any, hidden: Any, weight: Any, bias: Any, out: Any, vocab: int) -> None:
    """The floor is the least of the maxima of `EXACT_LOGITS` disjoint sets of ids, so that many logits reach it."""
    whole = vocab - vocab % EXACT_LOGITS
    for row in range(start, stop):
        low = high = splat(-np.inf)
        for first in range(0, whole, EXACT_LOGITS):
            low = maximum(low, load(rounded, (row, first)))
            high = maximum(high, load(rounded, (row, first + LANES)))
        floor = -largest(splat(0) - minimum(low, high))
        for first in range(0, whole, LANES):
            logits = load(rounded, (row, first))
            store(out, (row, first), logits)
            if any_positive(at_least(logits, splat(floor))):
                for token in range(first, first + LANES):
                    if out[row, token] >= floor:
                        out[row, token] = _logit(hidden, row, weight, bias, token)
        for token in range(whole, out.shape[1]):
            out[row, token] = _logit(hidden, row, weight, bias, token)


@kernel
def _logit(hidden: Any, row: int, weight: Any, bias: Any, token: int) -> np.float32:
    width = hidden.shape[1]
    products, rest = splat(0), to_float(bias[token]) if len(bias) else np.float32(0)
    for j in range(0, width - LANES + 1, LANES):
        products = products + load(hidden, (row, j)) * load(weight, (token, j))
    for j in range(width - width % LANES, width):
        rest += to_float(hidden[row, j]) * to_float(weight[token, j])
    return total(products) + rest


def _apply_head(processor: Any, lm_head: Any, hidden_states: torch.Tensor, embedding_bias: Any) -> torch.Tensor:
    logits = lm_head.quant_method.apply(lm_head, hidden_states, bias=embedding_bias)
    if (logits.dtype, processor.head_dtype) != (torch.bfloat16, torch.float32):
        return logits.to(processor.head_dtype or logits.dtype)
    return float32_logits(logits, hidden_states, lm_head.weight, embedding_bias, processor.org_vocab_size)


def install() -> None:
    LogitsProcessor._apply_head = _apply_head
