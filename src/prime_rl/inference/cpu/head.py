"""vLLM's `head_dtype = float32` for a bfloat16 model, at little more than the cost of the bfloat16 head.

vLLM's own would widen the whole weight at every step, and oneDNN's packed product can only round its sums. But a
logit's rounding matters in proportion to its probability. So the packed product finds each row's few hundred largest
logits, and only those are computed again.
"""

from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from prime_rl.jit import as_array, kernel, parallel, to_float

EXACT_LOGITS = 64  # a row has at least this many, and about five times as many on average
_LOGITS_PER_THREAD = 1 << 17


def float32_logits(
    rounded: torch.Tensor, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, vocab_size: int
) -> torch.Tensor:
    """`rounded`, which is `hidden @ weight.T + bias`, with its largest logits exact. Past `vocab_size` is padding."""
    out, rows = torch.empty(rounded.shape, dtype=torch.float32), rounded.shape[:-1].numel()
    logits, states, wide = (
        as_array(each.contiguous()).reshape(rows, each.shape[-1]) for each in (rounded, hidden, out)
    )
    arrays = logits, states, as_array(weight), as_array(weight.new_empty(0) if bias is None else bias), wide
    parallel(_refine, rows, *arrays, min(vocab_size, len(weight)), grain=_LOGITS_PER_THREAD // len(weight))
    return out


@kernel
def _refine(
    start: int, stop: int, rounded: Any, hidden: Any, weight: Any, bias: Any, out: Any, vocab_size: int
) -> None:
    """The floor is the least of the maxima of `EXACT_LOGITS` disjoint sets of ids, so that many logits reach it."""
    maxima = np.empty(EXACT_LOGITS, np.float32)
    for row in range(start, stop):
        logits = out[row]
        for token in range(len(logits)):
            logits[token] = to_float(rounded[row, token])
        maxima[:] = -np.inf
        for first in range(0, vocab_size - EXACT_LOGITS + 1, EXACT_LOGITS):
            run = logits[first : first + EXACT_LOGITS]
            for i in range(len(run)):
                maxima[i] = run[i] if run[i] > maxima[i] else maxima[i]
        floor = maxima.min()
        for first in range(0, vocab_size, EXACT_LOGITS):
            run, found = logits[first : min(first + EXACT_LOGITS, vocab_size)], False
            for i in range(len(run)):
                found |= run[i] >= floor
            for i in range(len(run) if found else 0):
                if run[i] >= floor:
                    run[i] = _dot(hidden[row], weight[first + i]) + (to_float(bias[first + i]) if len(bias) else 0)


@kernel
def _dot(left: Any, right: Any) -> np.float32:
    total = np.float32(0)
    for j in range(len(left)):
        total += to_float(left[j]) * to_float(right[j])
    return total


def _apply_head(processor: Any, lm_head: Any, hidden_states: torch.Tensor, embedding_bias: Any) -> torch.Tensor:
    logits = lm_head.quant_method.apply(lm_head, hidden_states, bias=embedding_bias)
    if (logits.dtype, processor.head_dtype) != (torch.bfloat16, torch.float32):
        return logits.to(processor.head_dtype or logits.dtype)
    return float32_logits(logits, hidden_states, lm_head.weight, embedding_bias, processor.org_vocab_size)


def install() -> None:
    LogitsProcessor._apply_head = _apply_head
