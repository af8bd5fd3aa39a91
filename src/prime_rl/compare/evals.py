"""The evals that a run folder holds: their means, and what they gave each prompt."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prime_rl.compare.scores import Outcomes
from prime_rl.errors import UserError
from prime_rl.monitors.metrics import Row, points_of
from prime_rl.monitors.settings import eval_samplings
from prime_rl.run.evals import metric_prefix
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import Report, read_report

MEAN_REWARD = re.compile(r"eval/(?:(.+)/)?(?<!/rewards/)reward/mean")


@dataclass(frozen=True, order=True)
class HeldOutReward:
    """One of the rewards that an eval gives."""

    sampling: str = ""  # empty for `orchestrator.eval.sampling`
    source: str = ""  # empty for all together

    @property
    def metric(self) -> str:
        return "/".join(filter(None, (metric_prefix(self.sampling), self.source, "reward/mean")))

    @property
    def label(self) -> str:
        return ", ".join(filter(None, ("Held-out reward", self.sampling, self.source)))


class StoredEvals:
    def __init__(self, folder: RunFolder, rows: Sequence[Row], settings: dict[str, Any]) -> None:
        self._folder, self._settings = folder, settings
        self._reports: dict[int, Report | None] = {}
        means: dict[int, dict[str, float]] = defaultdict(dict)
        self._with_failures: dict[int, set[str]] = defaultdict(set)  # the means that some failed rollout belongs in
        for row in rows:
            for name, step, value in points_of(row):
                if name.startswith("eval/") and MEAN_REWARD.fullmatch(name):
                    means[step][name] = value
                elif name.startswith("eval/") and name.endswith("/dropped_fraction") and value:
                    self._with_failures[step].add(name.removesuffix("dropped_fraction") + "reward/mean")
        self._means = dict(sorted(means.items()))

    def curve(self, metric: str) -> dict[int, float]:
        """By step, from 0 for the starting weights."""
        return {step: means[metric] for step, means in self._means.items() if metric in means}

    def rewards(self) -> set[HeldOutReward]:
        samplings = self._samplings() if self._means else ()

        def parse(metric: str) -> HeldOutReward:
            first, _, rest = (path := MEAN_REWARD.sub(r"\1", metric)).partition("/")
            return HeldOutReward(first, rest) if first in samplings else HeldOutReward("", path)

        return set(map(parse, {metric for means in self._means.values() for metric in means}))

    def outcomes(self, step: int, reward: HeldOutReward) -> list[Outcomes]:
        """Of each source. Empty if the run kept no scores for each prompt, as those of the first release did not."""
        if (report := self._report(step)) is None:
            return []
        chosen = (each for each in report.scores if each.sampling == reward.sampling)
        return [Outcomes.of(each, report) for each in chosen if reward.source in ("", each.source)]

    def omits_failures(self, step: int, metric: str) -> bool:
        """Whether a mean may leave out failed rollouts, as it did before they were recorded."""
        if metric not in self._with_failures.get(step, ()):
            return False
        report = self._report(step)
        return not (report and any(each.failed is not None for each in report.scores))

    @property
    def omits_any_failures(self) -> bool:
        return any(self.omits_failures(step, each) for step, metrics in self._with_failures.items() for each in metrics)

    def _samplings(self) -> Collection[str]:
        """A metric's name doesn't tell a sampling from a source."""
        last = self._report(max(self._means))
        return {*eval_samplings(self._settings), *(scores.sampling for scores in (last.scores if last else ()))}

    def _report(self, step: int) -> Report | None:
        """A comparison goes on without one that is lost, and says that it had no scores for each prompt."""
        if step not in self._reports:
            self._reports[step] = None
            with suppress(UserError):
                self._reports[step] = read_report(self._folder, step, "eval")
        return self._reports[step]
