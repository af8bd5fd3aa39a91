"""What the trainer reports about a step."""

import math
import resource
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from prime_rl.trainer.ranks import ALONE, Ranks
from prime_rl.trainer.tokens import SampledTokens, Scores


def summarize(sampled: SampledTokens, scores: Scores, ranks: Ranks = ALONE) -> dict[str, float]:
    """Over the tokens of all ranks."""
    log_ratio = scores.logprobs.double() - sampled.logprobs
    ratio, mismatch_kl, on_policy = log_ratio.exp(), log_ratio.expm1() - log_ratio, sampled.staleness == 0
    values = {
        "loss/mean": scores.losses,
        "is_masked/mean": scores.dropped,
        "entropy/all/mean": scores.entropy,
        "mismatch_kl/all/mean": mismatch_kl,
        "replay/ratio/mean": ratio,
        "replay/on_policy/ratio": ratio[on_policy],
        "replay/on_policy/mismatch_kl": mismatch_kl[on_policy],
    }
    if sampled.mask_sizes is None:
        values["entropy/full_vocab/mean"] = scores.entropy
    else:
        measured = scores.measured > 0
        values["entropy/full_vocab/mean"] = scores.full_entropy[measured]
        values["replay/kept_mass/mean"] = scores.kept_mass[measured]
        for age in sampled.staleness[measured].unique().tolist():
            values[f"replay/kept_mass/staleness_{age}"] = scores.kept_mass[measured & (sampled.staleness == age)]
    means = Means()
    means.add(values)
    # A single id has ratio 1 whatever the weights are, and would only thin out the tail.
    gaps = log_ratio.abs() if sampled.mask_sizes is None else log_ratio[sampled.mask_sizes > 1].abs()
    tails = {
        "mismatch_kl/all/p99": _p99(mismatch_kl, ranks),
        "mismatch_kl/all/max": _max(mismatch_kl, ranks),
        "replay/ratio/max": _max(ratio, ranks),
        "replay/abs_log_ratio/p99": _p99(gaps, ranks),
    }
    return means.over(ranks) | {name: value for name, value in tails.items() if value is not None}


def _max(values: Tensor, ranks: Ranks) -> float:
    return float(np.max(ranks.gather(values.max().item() if len(values) else -math.inf)))


def _p99(values: Tensor, ranks: Ranks) -> float | None:
    """Exact, though the values stay on their ranks. None are negative, so they sort as their bytes do."""
    bits, found = values.abs().view(torch.int64), bytearray()
    if not (place := math.ceil(0.99 * sum(ranks.gather(len(values))))):
        return None
    for shift in range(56, -1, -8):
        digits = bits >> shift & 255
        counts = ranks.sum(digits.bincount(minlength=256)).cpu().numpy()
        found.append(digit := int(counts.cumsum().searchsorted(place)))
        bits, place = bits[digits == digit], place - counts[:digit].sum()
    return float(np.frombuffer(found, ">f8")[0])


class Means:
    """Metrics that only some tokens have, and so perhaps only some ranks."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[Tensor, int]] = {}

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        for name, values in metrics.items():
            total, count = self._totals.get(name, (0, 0))
            self._totals[name] = total + values.double().sum(), count + len(values)

    def over(self, ranks: Ranks) -> dict[str, float]:
        totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for part in ranks.gather({name: (total.item(), count) for name, (total, count) in self._totals.items()}):
            for name, pair in part.items():
                totals[name] += pair
        return {name: float(total / count) for name, (total, count) in totals.items() if count}


def performance(tokens: int, step_s: float, device: torch.device) -> dict[str, float]:
    """`tokens` counts every sequence in full. Peak memory is in GiB: of the GPU, or else resident in this process."""
    if device.type == "cuda":
        peak_bytes = torch.cuda.max_memory_reserved(device)
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "time/step": step_s,
        "perf/tokens": tokens,
        "perf/throughput": tokens / step_s,
        "perf/peak_memory": peak_bytes / 2**30,
    }
