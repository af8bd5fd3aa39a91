"""Finding the rewards that every rollout gets alike. Most often, such a function has a bug."""

import math
import re
from collections import Counter
from collections.abc import Collection

from prime_rl.monitors.metrics import Metrics

STEPS_TO_BE_SURE = 3
ROUNDING = 1e-9  # equal floats can have a mean that differs from them, and so a deviation above 0
DEVIATION = re.compile(r"train/(?P<source>.+?)/rewards/(?P<name>.+)/std")


class ConstantRewards:
    """A reward that has ever varied is never reported, and any other only once."""

    def __init__(self, steps_to_be_sure: int, ignored_sources: Collection[str] = ()) -> None:
        self._steps_to_be_sure, self._ignored_sources = steps_to_be_sure, ignored_sources
        self._values: dict[tuple[str, str], float] = {}  # by source and name
        self._steps: Counter[tuple[str, str]] = Counter()
        self._settled: set[tuple[str, str]] = set()

    def note(self, row: Metrics) -> None:
        for match in filter(None, map(DEVIATION.fullmatch, row)):
            if match["source"] in self._ignored_sources:
                continue
            reward, mean = (match["source"], match["name"]), row.get(f"{match[0].removesuffix('std')}mean", math.nan)
            self._steps[reward] += 1
            first = self._values.setdefault(reward, mean)
            if not (math.isclose(mean, first, rel_tol=ROUNDING) and row[match[0]] <= ROUNDING * abs(first)):
                self._settled.add(reward)

    def warning(self, row: Metrics) -> str | None:
        self.note(row)
        found = [
            each for each, steps in self._steps.items() if steps >= self._steps_to_be_sure and each not in self._settled
        ]
        if not found:
            return None
        self._settled.update(found)
        facts = " and ".join(
            f"{name!r} of {source!r} has been {self._values[source, name]:g}" for source, name in found
        )
        return (
            f"The reward {facts} for every rollout so far, and a reward that is always the same teaches nothing. "
            "Check its function against the task's fields, or make the task easier or harder."
        )
