"""What the trainer reports about a step."""

import math
import resource
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from prime_rl.trainer.ranks import Ranks
from prime_rl.trainer.tokens import SampledTokens, Scores


def summarize(sampled: SampledTokens, scores: Scores) -> dict[str, float]:
    log_ratio = scores.logprobs.double() - sampled.logprobs
    ratio, mismatch_kl = log_ratio.exp(), log_ratio.expm1() - log_ratio
    metrics = {
        "loss/mean": scores.losses.mean(),
        "is_masked/mean": scores.dropped.mean(),
        "entropy/all/mean": scores.entropy.mean(),
        "mismatch_kl/all/mean": mismatch_kl.mean(),
        "mismatch_kl/all/p99": _p99(mismatch_kl),
        "mismatch_kl/all/max": mismatch_kl.max(),
        "replay/ratio/mean": ratio.mean(),
        "replay/ratio/max": ratio.max(),
    }
    if (on_policy := sampled.staleness == 0).any():
        metrics["replay/on_policy/ratio"] = ratio[on_policy].mean()
        metrics["replay/on_policy/mismatch_kl"] = mismatch_kl[on_policy].mean()
    # A single id has ratio 1 whatever the weights are, and would only thin out the tail.
    gaps = log_ratio.abs() if sampled.mask_sizes is None else log_ratio[sampled.mask_sizes > 1].abs()
    if len(gaps):
        metrics["replay/abs_log_ratio/p99"] = _p99(gaps)
    if sampled.mask_sizes is None:
        metrics["entropy/full_vocab/mean"] = metrics["entropy/all/mean"]
    elif (measured := scores.measured > 0).any():
        metrics["entropy/full_vocab/mean"] = scores.full_entropy[measured].mean()
        metrics["replay/kept_mass/mean"] = scores.kept_mass[measured].mean()
        for staleness in sampled.staleness[measured].unique().tolist():
            kept_mass = scores.kept_mass[measured & (sampled.staleness == staleness)]
            metrics[f"replay/kept_mass/staleness_{staleness}"] = kept_mass.mean()
    return {name: value.item() for name, value in metrics.items()}


def _p99(values: Tensor) -> Tensor:
    return values.kthvalue(math.ceil(0.99 * len(values))).values


class Means:
    """Metrics that only some tokens have. Every rank must give the same names."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self._names = names
        self._totals = torch.zeros(len(names), 2, dtype=torch.float64, device=device)

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        for name, values in metrics.items():
            totals = self._totals[self._names.index(name)]
            totals[0] += values.double().sum()
            totals[1] += len(values)

    def over(self, ranks: Ranks) -> dict[str, float]:
        totals = ranks.sum(self._totals).tolist() if self._names else []
        return {name: total / count for name, (total, count) in zip(self._names, totals, strict=True) if count}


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
