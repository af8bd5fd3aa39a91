"""`sample`: checks the settings, and shares the rows out among threads."""

import operator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from prime_rl.inference.sampler.kernels import SETTINGS, sample_rows
from prime_rl.jit import as_array, parallel
from prime_rl.masks import SamplingMasks, TailDraws

PerRow = ArrayLike | torch.Tensor

_LOGITS_PER_THREAD = 1 << 18


@dataclass(frozen=True)
class Samples:
    tokens: torch.Tensor
    """int64 [rows]"""
    logprobs: torch.Tensor
    """float32 [rows], under the distribution drawn from. For a greedy row, under the plain softmax of its logits."""
    masks: SamplingMasks
    """A greedy or untruncated row, or one that wants no mask, has an empty one."""
    mask_logprobs: torch.Tensor | None = None
    """float32 [ids], in the order of `masks.to_ids()`, if they were asked for."""
    tails: TailDraws | None = None
    """[rows, the most that any row asked for], if any did. A draw that was not made has a logprob of -inf."""


def sample(
    logits: torch.Tensor,
    *,
    temperature: PerRow | None = None,
    top_k: PerRow | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    seeds: PerRow | None = None,
    want_masks: PerRow = True,
    min_tokens_to_keep: PerRow = 1,
    want_mask_logprobs: bool = False,
    tail_samples: PerRow = 0,
) -> Samples:
    """Draw one token from each row of `logits` [rows, vocab], which is left unchanged.

    Each setting is a scalar or [rows]. They apply in vLLM's order: temperature (0 is greedy), min-p, top-k
    (0 or less is no bound), top-p. The `min_tokens_to_keep` likeliest ids outlast all three. Ties go to the lower id,
    and a logit of -inf is never kept. A row's result depends on its own logits, settings and seed alone; without
    seeds, they come from torch's generator. `tail_samples` further ids are drawn from outside each mask, with
    replacement, and change nothing else.
    """
    if logits.ndim != 2 or not logits.shape[1] or logits.device.type != "cpu":
        raise ValueError(f"expected logits [rows, vocab] on the CPU, got {tuple(logits.shape)} on {logits.device}")
    rows, vocab_size = logits.shape
    values = as_array((logits if logits.dtype == torch.bfloat16 else logits.float()).contiguous())
    settings = _settings(
        rows,
        temperature=1.0 if temperature is None else temperature,
        top_k=0 if top_k is None else top_k,
        top_p=1.0 if top_p is None else top_p,
        min_p=0.0 if min_p is None else min_p,
        seeds=torch.randint(1 << 62, (rows,)) if seeds is None else seeds,
        want_masks=want_masks,
        min_tokens_to_keep=min_tokens_to_keep,
        tail_samples=tail_samples,
    )
    draws = settings["tail_samples"].max(initial=0)
    tails = TailDraws(np.zeros((rows, draws), np.int32), np.full((rows, draws), -np.inf, np.float32))
    tokens, logprobs, counts = np.empty(rows, np.int64), np.empty(rows, np.float32), np.empty(rows, np.int32)

    def work(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        # Room for the widest masks. Pages that no id reaches are never touched, and cost nothing.
        top_k, least = settings["top_k"][start:stop], settings["min_tokens_to_keep"][start:stop]
        room = vocab_size + np.where(top_k > 0, np.minimum(np.maximum(top_k, least), vocab_size), vocab_size).sum()
        ids, of_ids = np.empty(room, np.int32), np.empty(room if want_mask_logprobs else 0, np.float32)
        scratch = np.empty(vocab_size, np.float32), np.empty(vocab_size, np.float32)
        used = sample_rows(start, stop, values, settings, tokens, logprobs, counts, ids, *scratch, of_ids, *tails)
        return ids[:used], of_ids[:used]

    ids, of_ids = map(np.concatenate, zip(*parallel(work, rows, grain=_LOGITS_PER_THREAD // vocab_size), strict=True))
    if rows and tokens.min() < 0:
        raise ValueError(f"row {tokens.argmin()} of the logits holds NaN or +inf, or nothing but -inf")
    masks = SamplingMasks.from_sorted_ids(ids, counts, vocab_size)
    mask_logprobs = torch.from_numpy(of_ids) if want_mask_logprobs else None
    return Samples(torch.from_numpy(tokens), torch.from_numpy(logprobs), masks, mask_logprobs, tails if draws else None)


_low_64_bits = np.frompyfunc(lambda seed: operator.index(seed) % (1 << 64), 1, 1)
_RANGES = {
    "temperature": ("finite and at least 0", lambda value: (value >= 0) & (value < np.inf)),
    "top_p": ("above 0 and at most 1", lambda value: (value > 0) & (value <= 1)),
    "min_p": ("between 0 and 1", lambda value: (value >= 0) & (value <= 1)),
    "min_tokens_to_keep": ("a whole number of at least 1", lambda value: (value >= 1) & (value % 1 == 0)),
    "tail_samples": ("a whole number of at least 0", lambda value: (value >= 0) & (value % 1 == 0)),
}


def _settings(rows: int, **given: PerRow) -> np.ndarray:
    settings = np.empty(rows, SETTINGS)
    for name, value in given.items():
        if isinstance(value, torch.Tensor):
            value = (value.double() if value.is_floating_point() else value).numpy(force=True)
        elif name == "seeds" and not isinstance(value, np.ndarray):
            # Python's integers may be negative or need all 64 bits, and NumPy would round such a mix to floats.
            value = np.asarray(_low_64_bits(np.asarray(value, object)), np.uint64)
        array = np.asarray(value)
        if array.shape not in [(), (1,), (rows,)]:
            raise ValueError(f"{name} must be a scalar or have one value for each of {rows} rows, got {array.shape}")
        if name in _RANGES:
            rule, holds = _RANGES[name]
            if np.count_nonzero(valid := holds(array)) != array.size:
                raise ValueError(f"{name} must be {rule}, got {array[~valid][0]}")
        elif array.size and array.dtype.kind not in "iub":
            raise ValueError(f"{name} must be whole numbers, got {array.dtype}")
        settings[name] = array
    return settings
