"""The sampler's work on one row, in numba.

One pass over the logits finds the maxima of strided blocks. They give a floor that no kept logit is under, and a
second pass, from the cache, collects the few candidates at or above it. Top-k and top-p then bisect for their
cut-off among the candidates, which stay in id order throughout: nothing is ever sorted.
Tail draws take three more passes, over a copy of the row from which the mask is struck out.
The steps share one file because numba keeps a compiled caller when a callee in another file changes.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from prime_rl.jit import bits_from_float, exp, float_from_bits, kernel, to_float

SETTINGS = np.dtype(
    [
        *[("temperature", "f8"), ("top_p", "f8"), ("min_p", "f8"), ("top_k", "i8"), ("seeds", "u8")],
        *[("want_masks", "?"), ("min_tokens_to_keep", "i8"), ("tail_samples", "i8")],
    ],
    align=True,
)

_LARGEST = np.finfo(np.float32).max
_MIN_BLOCKS = 2048
_BLOCKS_PER_KEPT_ID = 4  # then about 15% more candidates than top_k reach the floor
_SCAN = 64
_TAIL_BLOCK = 256
_SEED_STEP = 0x9E3779B97F4A7C15  # SplitMix64's
_FLOAT32_TERMS = 2048  # spread over the vector lanes, this many add up with little rounding


@kernel
def sample_rows(
    start: int,
    stop: int,
    logits: np.ndarray,
    settings: np.ndarray,
    tokens: np.ndarray,
    logprobs: np.ndarray,
    counts: np.ndarray,
    mask_ids: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    mask_logprobs: np.ndarray,
    tail_ids: np.ndarray,
    tail_logprobs: np.ndarray,
) -> int:
    """Fill in the rows' results, lay their masks end to end in `mask_ids`, and return how many ids those have.

    A row that cannot be sampled gets token -1. `values` and `weights` are scratch space for one row.
    Unless `mask_logprobs` is empty, it gets the logprob of each of `mask_ids`.
    """
    used = 0
    for index in range(start, stop):
        setting, ids = settings[index], mask_ids[used:]
        tokens[index], logprobs[index], size, peak, log_total = _sample_row(
            logits[index], setting, ids, values, weights
        )
        truncated = setting.top_k > 0 or setting.top_p < 1 or setting.min_p > 0
        counts[index] = size if truncated and setting.want_masks else 0
        if len(mask_logprobs) and counts[index]:
            scale = _scale(setting.temperature)
            for i in range(size):
                mask_logprobs[used + i] = (values[i] - peak) * scale - log_total
        if setting.tail_samples and counts[index]:
            _draw_tail(logits[index], setting, ids[:size], values, weights, tail_ids[index], tail_logprobs[index])
        used += counts[index]
    return used


@kernel
def _draw_tail(
    row: np.ndarray,
    setting: Any,
    mask: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
    ids: np.ndarray,
    logprobs: np.ndarray,
) -> None:
    """Draw from outside `mask`: a block of ids, and then one of those. The tail's peak weighs 1, so none underflows."""
    for token in range(len(row)):
        weights[token] = to_float(row[token])
    for token in mask:
        weights[token] = -np.inf
    peak = _block_maxima(weights, sums, min(len(row), _MIN_BLOCKS))
    if peak < -_LARGEST:
        for draw in range(setting.tail_samples):
            ids[draw] = mask[0]
        return
    scale, blocks, total = _scale(setting.temperature), -(-len(row) // _TAIL_BLOCK), 0.0
    for block in range(blocks):
        part, first = np.float32(0), block * _TAIL_BLOCK
        for j in range(min(_TAIL_BLOCK, len(row) - first)):
            weight = exp((weights[np.uint64(first + j)] - peak) * scale)
            weights[np.uint64(first + j)] = weight
            part += weight
        sums[block] = part
        total += np.float64(part)
    step, seed = np.uint64(_SEED_STEP), setting.seeds  # the token took the seed's first number, and these take the next
    for draw in range(setting.tail_samples):
        block = _draw(sums, blocks, _uniform(seed + step) * total)
        seed, first = seed + step + step, block * _TAIL_BLOCK
        token = first + _draw(weights[first:], min(_TAIL_BLOCK, len(row) - first), _uniform(seed) * sums[block])
        ids[draw], logprobs[draw] = token, (to_float(row[token]) - peak) * scale - math.log(total)


@kernel
def _sample_row(
    row: np.ndarray, setting: Any, ids: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> tuple[int, float, int, np.float32, float]:
    """The token, its logprob, how many of `ids` and `values` are its mask, the top logit, and the mask's log weight."""
    least = min(setting.min_tokens_to_keep, len(row))
    top_k = max(setting.top_k, least) if 0 < setting.top_k < len(row) else 0
    blocks = min(len(row), max(_MIN_BLOCKS, _BLOCKS_PER_KEPT_ID * max(top_k, least)))
    peak = _block_maxima(row, values, blocks)
    if not -_LARGEST <= peak <= _LARGEST:
        return -1, 0.0, 0, peak, 0.0
    if setting.temperature == 0:
        _collect(row, peak, ids, values)
        return ids[0], -math.log(_total_weight(row, peak, np.float32(1))), 0, peak, 0.0

    # A weight is a probability times a constant, such that the peak weighs 1.
    scale = _scale(setting.temperature)
    min_weight, total = setting.min_p, 0.0
    if setting.top_p < 1 and not top_k and not setting.min_p:
        total = _total_weight(row, peak, scale)
        min_weight = (1 - setting.top_p) * total / len(row)  # all lighter ids together weigh less than top-p drops
    floor = np.float32(max(peak + setting.temperature * math.log(min_weight), -_LARGEST))
    size, floor = _top_k(row, top_k, floor, peak, blocks, ids, values, weights)
    if size < least:  # the floor was too high
        _block_maxima(row, values, blocks)
        size, floor = _top_k(row, least, np.float32(-_LARGEST), peak, blocks, ids, values, weights)

    for i in range(size):
        weights[i] = exp((values[i] - peak) * scale)
    if setting.top_p < 1:
        total = total or _weight_from(values, weights, size, floor)
        size = _keep_heaviest(ids, values, weights, size, floor, peak, setting.top_p * total, least)
    total = _weight_from(values, weights, size, floor)
    drawn = _draw(weights, size, _uniform(setting.seeds) * total)
    return ids[drawn], (values[drawn] - peak) * scale - math.log(total), size, peak, math.log(total)


@kernel
def _scale(temperature: Any) -> np.float32:
    return np.float32(min(1 / temperature, _LARGEST))


@kernel
def _top_k(
    row: np.ndarray,
    k: int,
    floor: np.float32,
    peak: np.float32,
    blocks: int,
    ids: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
) -> tuple[int, np.float32]:
    """Collect the `k` highest logits that reach `floor`, or all if `k` is 0. `values` must hold the blocks' maxima.

    Returns how many there are, and a floor that none of them is under.
    """
    no_least = np.int64(0)  # numba would compile the callees once more for a literal
    if k:
        _fill_ones(weights, blocks)
        floor = _cutoff(values, weights, blocks, floor, peak, float(k), no_least)
    size = _collect(row, floor, ids, values)
    if 0 < k < size:
        _fill_ones(weights, size)
        size = _keep_heaviest(ids, values, weights, size, floor, peak, float(k), no_least)
    return size, floor


@kernel
def _block_maxima(row: np.ndarray, maxima: np.ndarray, blocks: int) -> np.float32:
    """Set `maxima[j] = row[j::blocks].max()`, and return the row's maximum, or NaN if it holds one."""
    for j in range(blocks):
        maxima[j] = -np.inf
    has_nan = False
    for first in range(0, len(row), blocks):
        for j in range(min(blocks, len(row) - first)):
            value = to_float(row[np.uint64(first + j)])  # an unsigned index has no wrap-around test, so it vectorises
            has_nan |= value != value
            maxima[j] = value if value > maxima[j] else maxima[j]
    peak = _rank(maxima[0])
    for j in range(blocks):
        peak = max(peak, _rank(maxima[j]))
    return np.float32(np.nan) if has_nan else _unrank(peak)


@kernel
def _total_weight(row: np.ndarray, peak: np.float32, scale: np.float32) -> float:
    total = 0.0
    for first in range(0, len(row), _FLOAT32_TERMS):
        part = np.float32(0)
        for j in range(min(_FLOAT32_TERMS, len(row) - first)):
            part += exp((to_float(row[np.uint64(first + j)]) - peak) * scale)
        total += np.float64(part)
    return total


@kernel
def _collect(row: np.ndarray, floor: np.float32, ids: np.ndarray, values: np.ndarray) -> int:
    """Write out the ids and values that are at least `floor`, and return how many there are."""
    size = 0
    for first in range(0, len(row), _SCAN):
        if first + _SCAN <= len(row):
            hits = _scan(row, first, floor)
        else:
            hits = np.uint64(0)
            for j in range(len(row) - first):
                hits |= np.uint64(to_float(row[first + j]) >= floor) << np.uint64(j)
        while hits:
            token = first + np.int64(trailing_zeros(hits))
            ids[size], values[size] = token, to_float(row[token])
            size += 1
            hits &= hits - np.uint64(1)
    return size


@intrinsic
def _scan(_context: Any, row: Any, _first: Any, _floor: Any) -> Any:
    """Bit `j` says whether `row[first + j] >= floor`. LLVM does not find this compare-to-bits form by itself."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        floats, words = ir.VectorType(ir.FloatType(), _SCAN), ir.VectorType(ir.IntType(32), _SCAN)
        stored = ir.VectorType(context.get_data_type(row.dtype), _SCAN)
        address = builder.gep(context.make_array(row)(context, builder, args[0]).data, [args[1]])
        values = builder.load(builder.bitcast(address, stored.as_pointer()), align=1)
        if row.dtype == types.uint16:
            values = builder.bitcast(builder.shl(builder.zext(values, words), words([16] * _SCAN)), floats)
        floor = builder.insert_element(floats(None), args[2], ir.IntType(32)(0))
        floors = builder.shuffle_vector(floor, floor, words(None))
        return builder.bitcast(builder.fcmp_ordered(">=", values, floors), ir.IntType(_SCAN))

    return types.uint64(row, types.int64, types.float32), generate


@kernel
def _keep_heaviest(
    ids: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    size: int,
    floor: np.float32,
    peak: np.float32,
    target: float,
    least: int,
) -> int:
    """Keep the fewest candidates that weigh `target` and number `least`, by falling value and then rising id.

    Returns how many.
    """
    cutoff = _cutoff(values, weights, size, floor, peak, target, least)
    kept_weight, lacking = 0.0, least
    for i in range(size):
        kept_weight += np.float64(weights[i] if values[i] > cutoff else np.float32(0))
        lacking -= values[i] > cutoff
    kept = 0
    for i in range(size):
        keep = values[i] > cutoff
        if values[i] == cutoff and (kept_weight < target or lacking > 0):
            keep = True
            lacking -= 1
            kept_weight += weights[i]
        ids[kept], values[kept], weights[kept] = ids[i], values[i], weights[i]
        kept += keep
    return kept


@kernel
def _cutoff(
    values: np.ndarray, weights: np.ndarray, size: int, floor: np.float32, peak: np.float32, target: float, least: int
) -> np.float32:
    """The highest value that, with all above it, weighs `target` and numbers `least`; or else `floor`."""
    low, high = np.int64(_rank(floor)), np.int64(_rank(peak))
    while low < high:
        middle = (low + high + 1) >> 1
        value = _unrank(np.int32(middle))
        weighs_enough = _weight_from(values, weights, size, value) >= target
        if weighs_enough and (least <= 1 or _count_from(values, size, value) >= least):
            low = middle
        else:
            high = middle - 1
    return _unrank(np.int32(low))


@kernel
def _weight_from(values: np.ndarray, weights: np.ndarray, size: int, floor: np.float32) -> float:
    total = 0.0
    for i in range(size):
        weight = weights[i]
        total += np.float64(weight if values[i] >= floor else np.float32(0))
    return total


@kernel
def _count_from(values: np.ndarray, size: int, floor: np.float32) -> int:
    count = 0
    for i in range(size):
        count += values[i] >= floor
    return count


@kernel
def _fill_ones(weights: np.ndarray, size: int) -> None:
    for i in range(size):
        weights[i] = 1


@kernel
def _draw(weights: np.ndarray, size: int, point: float) -> int:
    """The candidate in whose stretch of the summed weights `point` falls; never one that weighs nothing."""
    drawn = 0
    for i in range(size):
        if weights[i] > 0:
            drawn = i
            point -= weights[i]
            if point < 0:
                break
    return drawn


@kernel
def _uniform(seed: np.uint64) -> float:
    """SplitMix64's first output for `seed`, in [0, 1). Neighbouring seeds give unrelated numbers."""
    x = seed + np.uint64(_SEED_STEP)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return ((x ^ x >> np.uint64(31)) >> np.uint64(11)) * 2.0**-53


@kernel
def _rank(value: np.float32) -> np.int32:
    """Number the floats in their order, so that a bisection ends exactly on one."""
    bits = bits_from_float(value)
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@kernel
def _unrank(rank: np.int32) -> np.float32:
    return float_from_bits(np.uint32(rank ^ (rank >> 31 & 0x7FFFFFFF)))
