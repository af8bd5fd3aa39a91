"""vLLM's CPU sampler, with our sparse one between the logits and the token, logprob and mask."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import LogprobsTensors, SamplingMaskLists
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.logits_processors import LogitsContext
from vllm.v1.worker.cpu.sampler import CPUSampler, SamplerOutput

from prime_rl.inference.cpu.runner_ops import token_seeds
from prime_rl.inference.cpu.vectors import LANES, any_positive, at_least, load, splat, store, total
from prime_rl.inference.patches.mask_logprobs import LEAST_LOGPROB
from prime_rl.inference.patches.mask_tensors import scheduler_lists
from prime_rl.inference.patches.settings import min_tokens_to_keep, tail_samples, wants_mask, wants_mask_logprobs
from prime_rl.inference.sampler import Samples, sample
from prime_rl.jit import as_array, kernel

SMALLEST_TOP_P = np.finfo(np.float32).tiny


@dataclass(frozen=True)
class StepMasks:
    """Takes the place of vLLM's mask tensors: one row for each request, empty unless it is `wanted`."""

    drawn: Samples
    wanted: np.ndarray
    draws: np.ndarray  # how many of its tail draws each request asked for

    def tolists(self, num_sampled_tokens: np.ndarray) -> SamplingMaskLists:
        masks, wanted, logprobs = self.drawn.masks, self.wanted, None
        ids, _ = (masks if wanted.all() else masks.take(wanted)).to_ids()
        if self.drawn.mask_logprobs is not None:
            logprobs = self.drawn.mask_logprobs.clamp(min=LEAST_LOGPROB).half().numpy()
            logprobs = logprobs if wanted.all() else logprobs[wanted.repeat(masks.counts)]
        return scheduler_lists(ids, masks.counts * wanted, None, logprobs, self.drawn.tails, self.draws)


class SparseSampler(CPUSampler):
    """vLLM still keeps each request's settings, and applies penalties and biases."""

    def __init__(self, *, max_num_reqs: int, **kwargs: Any) -> None:
        super().__init__(max_num_reqs=max_num_reqs, **kwargs)
        if self.logprobs_mode not in ("processed_logprobs", "raw_logprobs"):
            raise NotImplementedError(f"The sparse sampler does not support logprobs_mode={self.logprobs_mode}.")
        self.wants_mask = np.zeros(max_num_reqs, bool)
        self.wants_mask_logprobs = np.zeros(max_num_reqs, bool)
        self.min_tokens_to_keep = np.ones(max_num_reqs, np.int64)
        self.tail_samples = np.zeros(max_num_reqs, np.int64)
        self.shifts_logits = np.zeros(max_num_reqs, bool)
        self.may_run_out = np.zeros(max_num_reqs, bool)  # of tokens that its grammar allows
        self.top_k = np.zeros(max_num_reqs, np.int64)  # vLLM's copy can't tell no bound from a wide one

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        self.sampling_states.add_request(req_idx, sampling_params)
        processors = [*self.logits_processors, self.thinking_budget_state]
        shifts = [processor.add_request(req_idx, sampling_params) for processor in processors]
        self.shifts_logits[req_idx] = any(shifts)
        self.may_run_out[req_idx] = sampling_params.structured_outputs is not None
        self.wants_mask[req_idx] = wants_mask(sampling_params)
        self.wants_mask_logprobs[req_idx] = wants_mask_logprobs(sampling_params)
        self.min_tokens_to_keep[req_idx] = min_tokens_to_keep(sampling_params)
        self.tail_samples[req_idx] = tail_samples(sampling_params)
        self.top_k[req_idx] = min(sampling_params.top_k, self.sampling_states.vocab_size)

    def __call__(self, raw_logits: torch.Tensor, batch: InputBatch) -> SamplerOutput:
        idx, states, seq_lens = batch.idx_mapping_np, self.sampling_states, batch.seq_lens.numpy()
        logits = self._shift(raw_logits, batch) if self.shifts_logits[idx].any() else raw_logits
        temperature, wanted = states.temperature_np[idx], self.wants_mask[idx]
        for row in np.flatnonzero(self.may_run_out[idx]):
            if logits[row].max() == -torch.inf:  # vLLM fails a request that leaves its grammar, and no other with it
                logits[row, 0] = 0
        drawn = sample(
            logits,
            temperature=temperature,
            top_k=self.top_k[idx],
            top_p=np.maximum(states.top_p_np[idx], SMALLEST_TOP_P),
            min_p=states.min_p_np[idx],
            seeds=token_seeds(states.seeds_np[idx], seq_lens - 1),
            want_masks=wanted | (states.num_logprobs[idx] > 1),  # the runners-up have to know where the mask ends
            min_tokens_to_keep=self.min_tokens_to_keep[idx],
            want_mask_logprobs=bool(self.wants_mask_logprobs[idx].any()),
            tail_samples=self.tail_samples[idx],
        )

        logprobs = None
        if (num_top := states.max_num_logprobs(idx)) >= 0:
            own, kept = drawn.logprobs, drawn.masks.counts
            if self.logprobs_mode == "raw_logprobs":
                logits, temperature, kept = raw_logits, np.ones_like(temperature), np.zeros_like(kept)
                own = logits.log_softmax(-1, dtype=torch.float32).gather(1, drawn.tokens[:, None])[:, 0]
            temperature, kept = np.where(temperature, temperature, 1), np.where(kept, kept, states.vocab_size)
            logprobs = top_logprobs(logits, drawn.tokens.numpy(), own.numpy(), temperature, kept, num_top)

        sampled = seq_lens >= batch.prefill_len_np  # a prompt that is still being read in chunks samples nothing
        masks = StepMasks(drawn, wanted & sampled, self.tail_samples[idx])
        return SamplerOutput(
            sampled_token_ids=drawn.tokens.view(-1, 1),
            logprobs_tensors=logprobs,
            num_nans=logits.isnan().sum(1) if self.compute_nans else None,
            num_sampled=torch.from_numpy(sampled.astype(np.int32)),
            num_rejected=torch.zeros(len(idx), dtype=torch.int32),
            sampling_mask_tensors=masks if self.return_sampling_mask else None,
        )

    def _shift(self, logits: torch.Tensor, batch: InputBatch) -> torch.Tensor:
        context = LogitsContext(
            expanded_idx_mapping=batch.expanded_idx_mapping,
            idx_mapping=batch.idx_mapping,
            idx_mapping_np=batch.idx_mapping_np,
            expanded_local_pos=batch.expanded_local_pos,
            input_ids=batch.input_ids[batch.logits_indices],
            pos=batch.positions[batch.logits_indices],
            seq_lens_upper_bound_np=batch.seq_lens.numpy(),
        )
        logits = logits.to(torch.float32, copy=True)
        for processor in self.logits_processors:
            logits = processor.apply(logits, context)
        self.thinking_budget_state.apply(logits, context)
        return logits


def top_logprobs(
    logits: torch.Tensor, tokens: np.ndarray, own: np.ndarray, temperature: np.ndarray, kept: np.ndarray, num_top: int
) -> LogprobsTensors:
    """Each drawn token's logprob `own` and rank, then the `num_top` likeliest ids and theirs.

    A mask is the `kept` likeliest ids, ties going to the lower id, and logprobs within it differ as their logits do.
    So one pass over the logits is enough, with no softmax.
    """
    ids = np.zeros((len(tokens), 1 + min(num_top, logits.shape[1])), np.int64)
    ids[:, 0] = tokens
    values = np.full(ids.shape, -np.inf, np.float32)
    if spare := -logits.shape[1] % LANES:
        logits = torch.nn.functional.pad(logits, (0, spare), value=-torch.inf)
    ranks = _rank_and_top(as_array(logits.contiguous()), ids, values)
    logprobs = own[:, None] + (values - values[:, :1]) / temperature[:, None]
    logprobs[np.arange(ids.shape[1]) > kept[:, None]] = -np.inf
    return LogprobsTensors(*map(torch.from_numpy, (ids, logprobs, np.minimum(ranks, kept))))


@kernel
def _rank_and_top(logits: Any, ids: Any, values: Any) -> Any:
    """Given a token in column 0 of `ids`, put the top ids in the others, and the logits of all in `values`."""
    ranks, lanes, last = np.empty(len(logits), np.int64), np.empty(LANES, np.float32), ids.shape[1] - 1
    for row in range(len(logits)):
        token = ids[row, 0]
        store(lanes, (0,), load(logits, (row, token - token % LANES)))
        values[row, 0] = lanes[token % LANES]
        own, above, filled = splat(values[row, 0]), splat(0), 0
        for start in range(0, logits.shape[1], LANES):
            vector = load(logits, (row, start))
            above = above + at_least(vector, own)
            if last and (filled < last or any_positive(vector - splat(values[row, last]))):
                store(lanes, (0,), vector)
                for lane in range(LANES):
                    if filled < last or lanes[lane] > values[row, last]:
                        at = filled = min(filled + 1, last)
                        while at > 1 and lanes[lane] > values[row, at - 1]:
                            ids[row, at], values[row, at] = ids[row, at - 1], values[row, at - 1]
                            at -= 1
                        ids[row, at], values[row, at] = start + lane, lanes[lane]
        ranks[row] = total(above)
    return ranks
