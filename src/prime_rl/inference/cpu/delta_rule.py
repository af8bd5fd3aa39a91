"""The gated delta rule of Qwen3.5 and Qwen3-Next, with its short convolution, on the states in vLLM's cache.

A request has a slot for its last few inputs and for a matrix for each head. Every token updates them in the same way,
whether it belongs to a prompt or a decode.
"""

from typing import Any

import numpy as np
import torch
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from prime_rl.errors import UserError
from prime_rl.inference.cpu.layers import rows_of
from prime_rl.inference.cpu.vectors import LANES, exp, load, splat, store, total
from prime_rl.jit import as_array, kernel, parallel

NORM_EPSILON = 1e-6
_PRODUCTS_PER_THREAD = 2**19


@kernel
def _convolve(x: Any, weight: Any, recent: Any, runs: Any, out: Any) -> None:
    """`weight` is [width, channels]. `recent` has each slot's last `width - 1` inputs, the oldest first."""
    width = len(weight)
    for start, stop, slot in runs:
        for token in range(start, stop):
            for i in range(0, x.shape[1], LANES):
                summed = load(x, (token, i)) * load(weight, (width - 1, i))
                for back in range(width - 1):
                    summed = summed + load(recent, (slot, back, i)) * load(weight, (back, i))
                for back in range(width - 2):
                    store(recent, (slot, back, i), load(recent, (slot, back + 1, i)))
                store(recent, (slot, width - 2, i), load(x, (token, i)))
                store(out, (token, i), summed)  # and read back, to round where transformers rounds
                summed = load(out, (token, i))
                store(out, (token, i), summed / (splat(1) + exp(splat(0) - summed)))


@kernel
def _normalised(mixed: Any, token: int, first: int, scale: float, out: Any) -> None:
    squares = splat(0)
    for i in range(0, len(out), LANES):
        squares = squares + load(mixed, (token, first + i)) * load(mixed, (token, first + i))
    factor = splat(scale / np.sqrt(total(squares) + NORM_EPSILON))
    for i in range(0, len(out), LANES):
        store(out, (i,), load(mixed, (token, first + i)) * factor)


@kernel
def _scan(begin: int, end: int, mixed: Any, decay: Any, beta: Any, states: Any, runs: Any, out: Any) -> None:
    """A range of (run, head) pairs. A row of `mixed` has the queries, the keys and the values."""
    _, heads, key_size, value_size = states.shape
    key_width = (mixed.shape[1] - heads * value_size) // 2
    query, key = np.empty(key_size, np.float32), np.empty(key_size, np.float32)
    for pair in range(begin, end):
        (start, stop, slot), head = runs[pair // heads], pair % heads
        first = head // (heads * key_size // key_width) * key_size
        for token in range(start, stop):
            _normalised(mixed, token, first, key_size**-0.5, query)
            _normalised(mixed, token, key_width + first, 1.0, key)
            kept = splat(decay[token, head])
            for j in range(0, value_size, LANES):
                recalled = read = splat(0)
                for i in range(key_size):
                    recalled = recalled + splat(key[i]) * load(states, (slot, head, i, j))
                value = load(mixed, (token, 2 * key_width + head * value_size + j))
                delta = (value - kept * recalled) * splat(beta[token, head])
                for i in range(key_size):
                    row = kept * load(states, (slot, head, i, j)) + splat(key[i]) * delta
                    store(states, (slot, head, i, j), row)
                    read = read + splat(query[i]) * row
                store(out, (token, head, j), read)


def _core(x: torch.Tensor, b: torch.Tensor, a: torch.Tensor, out: torch.Tensor, layer_name: Any) -> None:
    context = get_forward_context()
    layer = context.no_compile_layers[getattr(layer_name, "value", layer_name)]
    if layer.head_k_dim % LANES or layer.head_v_dim % LANES or layer.activation != "silu":
        raise UserError(f"On a CPU, linear attention needs SiLU, and head sizes that are multiples of {LANES}.")
    if context.attn_metadata is None:  # vLLM's profiling run, before there is a cache
        return
    step, (recent, states) = context.attn_metadata[layer.prefix], layer.kv_cache[:2]
    states = states.view(*states.shape[:2], layer.head_k_dim, layer.head_v_dim)
    count = step.num_decodes + step.num_prefills
    starts, slots = step.non_spec_query_start_loc.numpy(), step.non_spec_state_indices_tensor[:count].long()
    if step.has_initial_state is not None:
        fresh = slots[~step.has_initial_state[:count]]
        recent[fresh], states[fresh] = 0, 0
    runs = np.stack([starts[:count], starts[1 : count + 1], slots.numpy()], axis=1)
    decay = (-layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias)).exp().numpy()
    beta, weight = b.sigmoid().float().numpy(), as_array(layer.conv1d.weight[:, 0].T.contiguous())
    mixed = np.empty(x.shape, weight.dtype)

    def advance(runs: np.ndarray) -> None:
        _convolve(rows_of(x), weight, as_array(recent, dense_rows=True), runs, mixed)
        arguments = mixed, decay, beta, as_array(states, dense_rows=True), runs, as_array(out)
        grain = _PRODUCTS_PER_THREAD * len(runs) // (states[0, 0].numel() * len(x))
        parallel(_scan, len(runs) * states.shape[1], *arguments, grain=grain)

    if step.checkpoint is not None:  # the prefix cache wants the states in the middle of some prompts
        for run, offset, copy in zip(runs, step.checkpoint.offsets, step.checkpoint.state_indices, strict=False):
            if offset and copy != NULL_BLOCK_ID:
                advance(np.array([[run[0], run[0] + offset, run[2]]]))
                recent[copy], states[copy], run[0] = recent[run[2]], states[run[2]], run[0] + offset
    advance(runs)


def install() -> None:
    gdn_attention.register_cpu_gdn_attention_ops = lambda: None
    torch.ops.vllm.cpu_gdn_attention_core = _core  # type: ignore[attr-defined]
