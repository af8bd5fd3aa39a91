"""Stand-ins for the compiled helpers of vLLM's standalone CPU model runner, under vLLM's names and signatures.

`idx` maps the requests of a step to their rows in the runner's state, and `starts` to their first token in the step.
There are no draft tokens. NumPy does the bookkeeping, since its calls cost a fraction of torch's.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from vllm import _cpu_ops

_STAND_INS: dict[str, Callable[..., Any]] = {}


def _stand_in(function: Callable[..., ndarray | None]) -> Callable[..., ndarray | None]:
    """Register a function on arrays as vLLM's helper of that name on tensors."""

    @functools.wraps(function)
    def on_tensors(*arguments: Any) -> torch.Tensor | None:
        result = function(*(each.numpy() if isinstance(each, torch.Tensor) else each for each in arguments))
        return None if result is None else torch.from_numpy(result)

    _STAND_INS[function.__name__] = on_tensors
    return function


def install() -> None:
    for name, stand_in in {**_STAND_INS, "gumbel_sample_cpu": draw}.items():
        getattr(_cpu_ops, name)  # fails if vLLM has renamed it
        setattr(_cpu_ops, name, stand_in)


def _tokens(idx: ndarray, starts: ndarray) -> tuple[ndarray, ndarray]:
    """For each token of the step: its request's row in the state, and its offset in that request's query."""
    lengths = np.diff(starts)
    return np.repeat(idx, lengths), np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)


@_stand_in
def prepare_mrope_positions_cpu(
    positions: ndarray,
    of_prompts: ndarray,
    shifts: ndarray,
    idx: ndarray,
    starts: ndarray,
    prompt_lens: ndarray,
    computed: ndarray,
) -> None:
    """A position on each axis: from the table within a prompt, and counting on after it."""
    rows, offsets = _tokens(idx, starts[: len(idx) + 1])
    at, axes = computed[rows] + offsets, np.arange(len(positions))[:, None]
    listed = of_prompts[len(positions) * rows + axes, at]
    positions[:, : len(at)] = np.where(at < prompt_lens[rows], listed, at + shifts[rows])


@_stand_in
def gather_block_table_cpu(block_table: ndarray, output: ndarray, idx: ndarray, *unused: Any) -> None:
    output[: len(idx)] = block_table[idx]


@_stand_in
def compute_slot_mapping_cpu(*unused: Any) -> None:
    """Nothing reads the slots: our attention finds a token's page in the block table."""


@_stand_in
def prepare_prefill_inputs_cpu(
    input_ids: ndarray,
    _next: ndarray,
    idx: ndarray,
    starts: ndarray,
    all_ids: ndarray,
    _len: ndarray,
    computed: ndarray,
) -> None:
    row, offset = _tokens(idx, starts)
    input_ids[: len(row)] = all_ids[row, computed[row] + offset]


@_stand_in
def prepare_pos_seq_lens_cpu(idx: ndarray, starts: ndarray, computed: ndarray, pos: ndarray, seq_lens: ndarray) -> None:
    row, offset = _tokens(idx, starts)
    pos[: len(row)] = computed[row] + offset
    seq_lens[: len(idx)] = computed[idx] + np.diff(starts)
    seq_lens[len(idx) :] = 0


@_stand_in
def combine_sampled_and_draft_tokens_cpu(
    input_ids: ndarray,
    idx: ndarray,
    last: ndarray,
    starts: ndarray,
    seq_lens: ndarray,
    prefill_len: ndarray,
    *unused: Any,
) -> ndarray:
    """Feed each decoding request its last token, and return the tokens whose logits are wanted."""
    ends = starts[1:].astype(np.int64) - 1
    decoding = seq_lens > prefill_len[idx]
    input_ids[ends[decoding]] = last[idx[decoding], 0]
    return ends


@_stand_in
def post_update_cpu(
    idx: ndarray,
    computed: ndarray,
    last: ndarray,
    _bin_counts: None,
    sampled: ndarray,
    num_sampled: ndarray,
    _num_rejected: ndarray,
    starts: ndarray,
    all_ids: ndarray,
    total_len: ndarray,
) -> None:
    row, token = idx[num_sampled > 0], sampled[num_sampled > 0, 0]
    last[row, 0] = all_ids[row, total_len[row]] = token
    total_len[row] += 1
    computed[idx] += np.diff(starts)


@_stand_in
def get_prompt_logprobs_token_ids_cpu(
    _count: int, starts: ndarray, idx: ndarray, computed: ndarray, all_ids: ndarray
) -> ndarray:
    """The token that follows each token of the step."""
    row, offset = _tokens(idx, starts)
    return all_ids[row, np.minimum(computed[row] + offset + 1, all_ids.shape[1] - 1)].astype(np.int64)


@_stand_in
def apply_logit_bias_cpu(
    logits: ndarray,
    idx: ndarray,
    pos: ndarray,
    num_allowed: ndarray,
    allowed: ndarray,
    num_biased: ndarray,
    biased: ndarray,
    bias: ndarray,
    min_lens: ndarray,
    num_stops: ndarray,
    has_grammar: ndarray,
    stops: ndarray,
    _any_restore: bool,
) -> None:
    """`allowed_token_ids`, `logit_bias` and `min_tokens`, which gives way to a grammar that can only end."""
    for scores, row, position in zip(logits, idx, pos, strict=True):
        if num_allowed[row]:
            scores[np.isin(np.arange(len(scores)), allowed[row, : num_allowed[row]], invert=True)] = -np.inf
        scores[biased[row, : num_biased[row]]] += bias[row, : num_biased[row]]
        if position + 1 < min_lens[row]:
            ends = stops[row, : num_stops[row]]
            before, scores[ends] = scores[ends], -np.inf
            if has_grammar[row] and scores.max() == -np.inf:
                scores[ends] = before


def token_seeds(request_seeds: ndarray, positions: ndarray) -> ndarray:
    """One seed for each (request's seed, position), so that a draw depends on neither the batch nor preemption."""
    return _scramble(_scramble(request_seeds.view(np.uint64)) + positions.astype(np.uint64))


def _scramble(bits: ndarray) -> ndarray:
    """One step of SplitMix64."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def draw(
    logits: torch.Tensor,
    idx: torch.Tensor,
    temperature: torch.Tensor,
    seeds: torch.Tensor,
    pos: torch.Tensor,
    *unused: Any,
) -> torch.Tensor:
    """The draw of vLLM's own sampler. Inverting the cumulative mass needs one random number a row, not one an id."""
    uniform = torch.from_numpy((token_seeds(seeds[idx].numpy(), pos.numpy()) >> np.uint64(12)) / 2.0**52)
    mass = logits.softmax(-1, dtype=torch.float32).cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(mass, uniform[:, None] * mass[:, -1:], right=True)[:, 0]
    greedy = temperature[idx] == 0
    tokens[greedy] = logits[greedy].argmax(-1)
    return tokens
