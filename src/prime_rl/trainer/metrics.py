"""What the trainer reports about a step."""

import math
import resource
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from prime_rl.algorithm.distributions import mismatch_kl
from prime_rl.configs.algorithm import KLTerm
from prime_rl.configs.loss_inputs import Model
from prime_rl.trainer.heads import AnyHead, Head, vocabulary_kl
from prime_rl.trainer.ranks import Ranks

KL_NAMES = {Model.TEACHER: "teacher_kl", Model.REFERENCE: "reference_kl"}
BEFORE_ANY_UPDATE = ("mismatch_kl/", "replay/", "routing/")


class StepMetrics:
    """Gathers values for each token, micro-batch by micro-batch, and summarises those of all ranks."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[Tensor, int]] = {}  # only some tokens have each, and so perhaps only some ranks
        self._log_ratios: list[Tensor] = []
        self._gaps: list[Tensor] = []

    def add(self, name: str, values: Tensor) -> None:
        """Count these values towards the mean that is reported under `name`."""
        total, count = self._totals.get(name, (0, 0))
        self._totals[name] = total + values.detach().double().sum(), count + len(values)

    @torch.no_grad()
    def add_mismatch(self, policy: Head, staleness: Tensor, measured: np.ndarray) -> None:
        """Compare the policy with the sampler. With no tail draws, the `measured` tokens take the dense head."""
        tokens, on_policy = policy.tokens, staleness == 0
        log_ratio = policy.logprobs.double() - tokens.logprobs
        ratio, mismatch = log_ratio.exp(), log_ratio.expm1() - log_ratio
        self.add("entropy/all/mean", policy.entropy)
        self.add("mismatch_kl/all/mean", mismatch)
        self.add("replay/ratio/mean", ratio)
        self.add("replay/on_policy/ratio", ratio[on_policy])
        self.add("replay/on_policy/mismatch_kl", mismatch[on_policy])
        self._log_ratios.append(log_ratio)
        # A single id has ratio 1 whatever the weights are, and would only thin out the tail.
        self._gaps.append(log_ratio if tokens.masks is None else log_ratio[tokens.sizes > 1])
        if tokens.masks is None:
            self.add("entropy/full_vocab/mean", policy.entropy)
            return
        if "mask_logprobs" in tokens.fields:
            self.add("mismatch_kl/mask/mean", mismatch_kl(policy.mask_logprobs, tokens.mask_logprobs, tokens.sizes))
        if tokens.has_tails or len(measured):
            kept_mass, entropy = policy.mass_from_draws() if tokens.has_tails else policy.mass(measured)
            ages = staleness if tokens.has_tails else staleness[measured]
            self.add("entropy/full_vocab/mean", entropy)
            self.add("replay/kept_mass/mean", kept_mass)
            for age in ages[ages >= 0].unique().tolist():
                self.add(f"replay/kept_mass/staleness_{age}", kept_mass[ages == age])

    @torch.no_grad()
    def add_kl(
        self, model: Model, term: KLTerm, values: Tensor, heads: tuple[Head, AnyHead], measured: np.ndarray
    ) -> None:
        """A KL term's values, and the KL between the two heads over the vocabulary at the `measured` tokens."""
        self.add(f"{KL_NAMES[model]}/all/mean", values)
        if term.over == "vocabulary":
            self.add(f"{KL_NAMES[model]}/full_vocab/mean", values)
        elif len(measured) and not heads[1].served:
            self.add(f"{KL_NAMES[model]}/full_vocab/mean", vocabulary_kl(term, *heads, measured))

    def summarize(self, ranks: Ranks) -> dict[str, float]:
        totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for part in ranks.gather({name: (total.item(), count) for name, (total, count) in self._totals.items()}):
            for name, pair in part.items():
                totals[name] += pair
        means = {name: float(total / count) for name, (total, count) in totals.items() if count}
        return means | self._tails(ranks) if ranks.max(len(self._log_ratios)) else means

    def _tails(self, ranks: Ranks) -> dict[str, float]:
        nothing = torch.empty(0, dtype=torch.float64, device=ranks.device)
        log_ratio = torch.cat([nothing, *self._log_ratios])
        mismatch = log_ratio.expm1() - log_ratio
        tails = {
            "mismatch_kl/all/p99": _p99(mismatch, ranks),
            "mismatch_kl/all/max": _max(mismatch, ranks),
            "replay/ratio/max": _max(log_ratio.exp(), ranks),
            "replay/abs_log_ratio/p99": _p99(torch.cat([nothing, *self._gaps]), ranks),
        }
        return {name: value for name, value in tails.items() if value is not None}


def _max(values: Tensor, ranks: Ranks) -> float:
    return float(np.max(ranks.gather(values.max().item() if len(values) else -math.inf)))


def _p99(values: Tensor, ranks: Ranks) -> float | None:
    """The 99th percentile of their sizes. It is exact though they stay on their ranks, as sizes sort by their bytes."""
    bits, found = values.abs().view(torch.int64), bytearray()
    if not (place := math.ceil(0.99 * sum(ranks.gather(len(values))))):
        return None
    for shift in range(56, -1, -8):
        digits = bits >> shift & 255
        counts = ranks.sum(digits.bincount(minlength=256)).cpu().numpy()
        found.append(digit := int(counts.cumsum().searchsorted(place)))
        bits, place = bits[digits == digit], place - counts[:digit].sum()
    return float(np.frombuffer(found, ">f8")[0])


def over_updates(updates: Sequence[dict[str, float]]) -> dict[str, float]:
    """A step's metrics, from those of its optimiser steps. Only the first compares the sampler with unmoved weights."""
    first, *later = updates
    names = dict.fromkeys(name for each in updates for name in each if not name.startswith(BEFORE_ANY_UPDATE))
    metrics = first | {name: fmean(each[name] for each in updates if name in each) for name in names}
    metrics["time/forward_backward"] = sum(each["time/forward_backward"] for each in updates)
    metrics["optim/skipped_steps"] = updates[-1]["optim/skipped_steps"]
    if later:
        metrics["drift/mismatch_kl/mean"] = fmean(each["mismatch_kl/all/mean"] for each in later)
        metrics["drift/mismatch_kl/last"] = later[-1]["mismatch_kl/all/mean"]
    return metrics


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
