"""Causal attention that reads vLLM's paged KV cache in place.

Each token is computed alone, whether it belongs to a prompt or a decode, so its result does not depend on the batch.
A cache page holds the keys of 16 tokens as [head_size, 16], so that one vector spans the tokens, then their values as
[16, head_size].
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder, AttentionType, CommonAttentionMetadata
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from prime_rl.inference.cpu.vectors import LANES, exp, largest, load, maximum, splat, store, total
from prime_rl.jit import as_array, kernel, parallel

BLOCK_SIZE = LANES
PAIRS_PER_THREAD = 96


class AttentionPlan(NamedTuple):
    """Where each token of one forward pass belongs; the same for all layers."""

    requests: np.ndarray  # [tokens] the token's row of `block_table`
    positions: np.ndarray  # [tokens]
    block_table: np.ndarray  # [requests, blocks] of pages

    @classmethod
    def plan(cls, query_starts: np.ndarray, seq_lens: np.ndarray, block_table: np.ndarray) -> "AttentionPlan":
        requests = np.repeat(np.arange(len(seq_lens)), np.diff(query_starts))
        return cls(requests, np.arange(len(requests)) + (seq_lens - query_starts[1:])[requests], block_table)


@kernel
def _write(key: Any, value: Any, cache: Any, requests: Any, positions: Any, block_table: Any) -> None:
    tokens, kv_heads, head_size = key.shape
    for token in range(tokens):
        block, slot = divmod(positions[token], BLOCK_SIZE)
        for kv_head in range(kv_heads):
            page = cache[block_table[requests[token], block], kv_head]
            for d in range(head_size):
                page[d * BLOCK_SIZE + slot] = key[token, kv_head, d]
            for d in range(0, head_size, LANES):
                store(page, ((BLOCK_SIZE + slot) * head_size + d,), load(value, (token, kv_head, d)))


@numba.njit(inline="always")
def _weighted_sum(weights: Any, first: int, count: int, cache: Any, start: int, stride: int) -> Any:
    """The sum of weights[first + i] * the vector at cache[start + i * stride], in four chains to hide latency."""
    a = b = c = d = splat(0)
    for i in range(0, count - 3, 4):
        at, weight = start + i * stride, np.uint64(first + i)  # unsigned: no test for a negative index
        a = a + splat(weights[weight]) * load(cache, (at,))
        b = b + splat(weights[weight + np.uint64(1)]) * load(cache, (at + stride,))
        c = c + splat(weights[weight + np.uint64(2)]) * load(cache, (at + 2 * stride,))
        d = d + splat(weights[weight + np.uint64(3)]) * load(cache, (at + 3 * stride,))
    for i in range(count - count % 4, count):
        a = a + splat(weights[first + i]) * load(cache, (start + i * stride,))
    return (a + b) + (c + d)


@kernel
def _attend(start: int, stop: int, query: Any, pages: Any, step: Any, settings: Any, out: Any) -> None:
    """Attention for a range of (KV head, token) pairs."""
    (requests, positions, block_table), (scale, window, cap) = step, settings
    tokens, heads, head_size = query.shape
    _, kv_heads, page_size = pages.shape
    cache, group = pages.reshape(-1), heads // kv_heads
    scaled = np.empty(head_size, np.float32)
    scores = np.empty(block_table.shape[1] * BLOCK_SIZE, np.float32)
    for pair in range(start, stop):
        kv_head, token = divmod(pair, tokens)
        request, end = requests[token], positions[token] + 1
        begin = max(end - window, 0)
        blocks = range(begin // BLOCK_SIZE, (end - 1) // BLOCK_SIZE + 1)
        for head in range(kv_head * group, (kv_head + 1) * group):
            for d in range(0, head_size, LANES):
                store(scaled, (d,), load(query, (token, head, d)) * splat(scale))
            for block in blocks:
                keys = (block_table[request, block] * kv_heads + kv_head) * page_size
                store(scores, (block * BLOCK_SIZE,), _weighted_sum(scaled, 0, head_size, cache, keys, BLOCK_SIZE))
            for position in range(begin, end if cap else begin):
                scores[position] = cap * np.tanh(scores[position] / cap)
            for hidden in range(blocks.start * BLOCK_SIZE, begin):
                scores[hidden] = -np.inf
            for hidden in range(end, blocks.stop * BLOCK_SIZE):
                scores[hidden] = -np.inf

            peak, mass = splat(-np.inf), splat(0)
            for block in blocks:
                peak = maximum(peak, load(scores, (block * BLOCK_SIZE,)))
            peak = splat(largest(peak))
            for block in blocks:
                weights = exp(load(scores, (block * BLOCK_SIZE,)) - peak)
                store(scores, (block * BLOCK_SIZE,), weights)
                mass = mass + weights

            for d in range(0, head_size, LANES):
                mixed = splat(0)
                for block in blocks:
                    first = block * BLOCK_SIZE
                    values = (block_table[request, block] * kv_heads + kv_head) * page_size + page_size // 2
                    mixed = mixed + _weighted_sum(
                        scores, first, min(end - first, BLOCK_SIZE), cache, values + d, head_size
                    )
                store(out, (token, head, d), mixed / splat(total(mass)))


def paged_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    kv_cache: torch.Tensor,
    step: AttentionPlan,
    output: torch.Tensor,
    *,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
) -> None:
    """Add this step's keys and values to `kv_cache` [pages, kv_heads, 16, 2 * head_size], then attend to it.

    All writes come first: requests that share a prompt may read pages that another fills in the same step.
    """
    pages = as_array(kv_cache.view(*kv_cache.shape[:2], -1))
    _write(as_array(key), as_array(value, dense_rows=True), pages, *step)
    settings = scale, window or 2**31, float(soft_cap or 0)
    arguments = as_array(query, dense_rows=True), pages, tuple(step), settings, as_array(output)
    parallel(_attend, key.shape[0] * key.shape[1], *arguments, grain=PAIRS_PER_THREAD)


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **extras: Any,
    ) -> None:
        features = {
            f"a head size of {head_size}, which is not a multiple of {LANES}": head_size % LANES,
            "ALiBi": alibi_slopes is not None,
            f"a KV cache in {kv_cache_dtype}": kv_cache_dtype != "auto",
            f"{attn_type} attention": attn_type != AttentionType.DECODER,
            "a KV cache shared between layers": kv_sharing_target_layer_name,
            **{name: setting is not None for name, setting in extras.items()},
        }
        if lacking := [name for name, used in features.items() if used]:
            raise NotImplementedError(f"Attention on the CPU does not support {' or '.join(lacking)}.")
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.options: dict[str, Any] = {"scale": scale, "window": sliding_window, "soft_cap": logits_soft_cap}

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        step: AttentionPlan | None,
        output: torch.Tensor,
        **unused: Any,
    ) -> torch.Tensor:
        if step is None:  # vLLM's profiling run, before there is a cache
            return output.zero_()
        paged_attention(query, key, value, kv_cache, step, output, **self.options)
        return output


class StepPlanner(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in vLLM, though it has a body
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> AttentionPlan:
        batch = common_attn_metadata
        return AttentionPlan.plan(
            batch.query_start_loc.numpy(), batch.seq_lens.numpy(), batch.block_table_tensor.numpy()
        )


class PagedAttentionBackend(CPUAttentionBackend):
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [BLOCK_SIZE]

    @staticmethod
    def get_impl_cls() -> Any:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> Any:
        return StepPlanner
