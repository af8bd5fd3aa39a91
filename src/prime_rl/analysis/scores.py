"""The rewards of evals, and a score for each of their prompts such that a failed rollout helps neither side."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import ClassVar, Self

from prime_rl.run.reports import EvalScores, Report, metric_prefix

Prompt = tuple[str, str]  # its source and its key


@dataclass(frozen=True, order=True)
class HeldOutReward:
    """One of the rewards that an eval gives."""

    sampling: str = ""  # empty for `orchestrator.eval.sampling`
    source: str = ""  # empty for all together

    METRIC: ClassVar = re.compile(r"eval/(?:(.+)/)?(?<!/rewards/)reward/mean")

    @classmethod
    def of(cls, metric: str, samplings: Collection[str]) -> Self:
        """Parse the name of a mean, which alone doesn't tell a sampling from a source."""
        first, _, rest = (path := cls.METRIC.sub(r"\1", metric)).partition("/")
        return cls(first, rest) if first in samplings else cls("", path)

    @property
    def metric(self) -> str:
        return "/".join(filter(None, (metric_prefix(self.sampling), self.source, "reward/mean")))

    @property
    def label(self) -> str:
        return ", ".join(filter(None, ("Held-out reward", self.sampling, self.source)))


@dataclass(frozen=True)
class Outcomes:
    """Of the rollouts of one eval, for one source under one sampling."""

    source: str
    rewards: dict[str, list[float]]  # by the prompt's key
    failed: dict[str, int] = field(default_factory=dict)
    nameless: int = 0  # prompts whose rollouts all failed, and whose keys were not recorded
    is_whole: bool = True  # whether these account for every failed rollout

    @classmethod
    def of(cls, scores: EvalScores, report: Report) -> "Outcomes":
        """Read a report's scores. Failures that were not recorded are worked out from the counts in its metrics."""
        rewards = {key: values for key, values in scores.rewards.items() if values}
        prefix = f"{metric_prefix(scores.sampling)}/{scores.source}"
        dropped = report.metrics.get(f"{prefix}/dropped_fraction", 0)
        if scores.failed is not None or not dropped:
            return cls(scores.source, rewards, scores.failed or {})
        sizes = (name.removeprefix(f"{prefix}/pass@") for name in report.metrics if name.startswith(f"{prefix}/pass@"))
        size = max((int(each) for each in sizes if each.isdecimal()), default=0)
        failed = {key: size - len(values) for key, values in rewards.items() if len(values) < size}
        nameless = max(0, round(report.metrics.get(f"{prefix}/prompts", 0)) - len(rewards))
        count = sum(failed.values()) + nameless * size
        total = count + sum(map(len, rewards.values()))
        return cls(scores.source, rewards, failed, nameless, is_whole=count > 0 and count == round(dropped * total))

    @property
    def keys(self) -> set[str]:
        return self.rewards.keys() | self.failed.keys()


def prompt_scores(evals: Sequence[Sequence[Outcomes]]) -> list[dict[Prompt, float] | None]:
    """Average each prompt's rollouts in each eval. An eval gives None if it isn't known which of them failed.

    A failure scores 0, or the source's lowest reward in any of these evals if that is lower. With a floor of its own,
    an eval would gain by failing wherever the others score lowest.
    """
    floors: dict[str, float] = defaultdict(float)
    keys: dict[str, set[str]] = defaultdict(set)
    for each in (each for sources in evals for each in sources):
        floors[each.source] = min([floors[each.source], *map(min, each.rewards.values())])
        keys[each.source] |= each.keys

    def scores(sources: Sequence[Outcomes]) -> dict[Prompt, float] | None:
        found = {}
        for each in sources:
            floor, absent = floors[each.source], keys[each.source] - each.keys if each.nameless else set()
            if not each.is_whole or len(absent) > each.nameless:
                return None
            for key in each.keys:
                found[each.source, key] = fmean(each.rewards.get(key, []) + [floor] * each.failed.get(key, 0))
            failed_in_all = (f"failed #{number}" for number in range(each.nameless - len(absent)))
            found |= {(each.source, key): floor for key in (*absent, *failed_in_all)}
        return found

    return list(map(scores, evals))
