"""Warnings about rewards, masks, importance ratios and lost work. Each comes once and says what to change."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from prime_rl.configs.sampling import TrainSamplingConfig
from prime_rl.monitors.transcript_text import rollouts_command
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import Metrics
from prime_rl.run.settings import summarize_settings, train_sampling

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


MAX_TOP_K_BOUND_FRACTION = 0.1
MAX_SINGLETON_FRACTION = 0.98
MAX_RATIO_ERROR = 0.02
MAX_MISMATCH_KL = 0.01
MAX_LOST_MASS = 0.1
MAX_TRUNCATED_FRACTION = 0.25

SAMPLING = "orchestrator.train.sampling"
KEPT_MASS_AT = "replay/kept_mass/staleness_"
COUNT_WARNINGS = {
    "dropped/error": "{:g} rollouts failed and were dropped. logs/orchestrator.log says why.",
    "dropped/timeout": "{:g} rollouts timed out and were dropped. The limit is `orchestrator.env_timeout_s`.",
    "dropped/too_long": "{:g} rollouts were dropped, since their prompts leave no room. Raise `seq_len`.",
    "dropped/no_reward": "{:g} rollouts were dropped, since all their rewards gave None. Return 0 for a bad answer.",
    "malformed_tool_calls": (
        "{:g} tool calls could not be parsed, and did not run. Check that `orchestrator.renderer.name` suits the "
        "model, and that `orchestrator.train.sampling.max_completion_tokens` leaves room for a whole call."
    ),
    "unproven_servers": "{:g} servers can't prove that they hold the trained weights. logs/orchestrator.log says why.",
    "data/too_long": "{:g} conversations were too long, and were left out. Raise `seq_len`.",
    "data/truncated": "{:g} conversations were too long, and were cut. Raise `data.seq_len`.",
    "val/too_long": "{:g} conversations were too long, and are not in the validation loss. Raise `val.data.seq_len`.",
    "val/truncated": "{:g} conversations were too long, and are cut for the validation loss. Raise `val.data.seq_len`.",
    "optim/skipped_steps": "A step was skipped for a loss or gradient that is not finite. Try a lower learning rate.",
}


class Health:
    def __init__(self, settings: dict[str, Any], folder: RunFolder | None = None) -> None:
        self._folder = folder
        self._sampling = train_sampling(settings) or TrainSamplingConfig()
        self._settings = summarize_settings(settings)
        self._fresh_mass = 1.0
        steps_to_be_sure = min(STEPS_TO_BE_SURE, self._settings.max_steps or STEPS_TO_BE_SURE)
        self._constant = ConstantRewards(steps_to_be_sure, self._settings.sources_without_advantages)
        self._checks: list[Callable[[Metrics], str | None]] = [partial(self._counted, name) for name in COUNT_WARNINGS]
        self._checks += [self._truncated, self._evals_truncated]
        self._checks += [self._top_k_decides, self._singletons, self._ratio_off, self._mismatch, self._mass_leaves]

    def recall(self, rows: Iterable[Metrics]) -> None:
        """Take in the steps of earlier launches: a reward that the model has since mastered was not always the same."""
        for row in rows:
            self._constant.note(row)

    def warnings(self, row: Metrics) -> list[str]:
        """List what is wrong at this step and has not been warned of before."""
        found = {check: text for check in self._checks if (text := check(row))}
        self._checks = [check for check in self._checks if check not in found]
        constant = self._constant.warning(row)
        return [*found.values(), *([constant + self._rollouts_hint(row)] if constant else [])]

    def _rollouts_hint(self, row: Metrics, *flags: str) -> str:
        step = row.get("step")
        if self._folder is None or step is None or not self._folder.transcript(int(step)).exists():
            return ""
        return f" See: {rollouts_command(self._folder, '--step', step, *flags)}"

    def _counted(self, name: str, row: Metrics) -> str | None:
        if not (count := sum(value for key, value in row.items() if key.endswith(name))):
            return None
        flag = "--dropped" if name.startswith("dropped/") else "--malformed"
        return COUNT_WARNINGS[name].format(count) + (self._rollouts_hint(row, flag) if row.get(f"train/{name}") else "")

    def _truncated(self, row: Metrics) -> str | None:
        if (fraction := row.get("train/truncated_fraction", 0)) <= MAX_TRUNCATED_FRACTION:
            return None
        return (
            f"{fraction:.0%} of the rollouts were cut off by a length limit, and were used as they stood. "
            f"Raise {_length_limits(SAMPLING)}, or ask for shorter answers.{self._rollouts_hint(row, '--truncated')}"
        )

    def _evals_truncated(self, row: Metrics) -> str | None:
        """Warn of truncated evals, unless training is truncated too and has its own warning."""
        fraction = max(row.get("eval/truncated_fraction", 0), row.get("eval/initial/truncated_fraction", 0))
        if fraction <= MAX_TRUNCATED_FRACTION or row.get("train/truncated_fraction", 0) > MAX_TRUNCATED_FRACTION:
            return None
        return (
            f"{fraction:.0%} of the eval's rollouts were cut off by a length limit, which may lower its score. "
            f"Raise {_length_limits('orchestrator.eval.sampling')}."
        )

    def _top_k_decides(self, row: Metrics) -> str | None:
        fraction = row.get("replay/top_k_bound_fraction", 0)
        top_k_alone = self._sampling.top_p == 1 and self._sampling.min_p == 0
        if fraction <= MAX_TOP_K_BOUND_FRACTION or top_k_alone:
            return None
        return (
            f"The top-k bound of {self._sampling.top_k_bound} cuts {fraction:.0%} of the masks shorter than top_p or "
            f"min_p would. Raise `{SAMPLING}.top_k`, or set it to 0 for no bound."
        )

    def _singletons(self, row: Metrics) -> str | None:
        fraction = row.get("replay/singleton_fraction", 0)
        if fraction <= MAX_SINGLETON_FRACTION:
            return None
        sampling = self._sampling
        change = f"Raise `{SAMPLING}.top_p`" if sampling.top_p < 1 else f"Lower `{SAMPLING}.min_p`"
        if sampling.top_k_bound == 1 or (sampling.top_p == 1 and sampling.min_p == 0):
            change = f"Raise `{SAMPLING}.top_k`"
        return (
            f"{fraction:.1%} of the masks hold a single id, and such tokens give no policy gradient. "
            f"{change}, or raise `{SAMPLING}.temperature` or `{SAMPLING}.min_tokens_to_keep`."
        )

    def _ratio_off(self, row: Metrics) -> str | None:
        ratio = row.get("replay/on_policy/ratio", 1)
        if abs(ratio - 1) <= MAX_RATIO_ERROR:
            return None
        return f"With the same weights on both sides, the mean importance ratio is {ratio:.3f}, not 1. {self._remedy()}"

    def _mismatch(self, row: Metrics) -> str | None:
        kl = row.get("replay/on_policy/mismatch_kl", 0)
        if kl <= MAX_MISMATCH_KL:
            return None
        return f"With the same weights on both sides, the mismatch KL is {kl:.2g}. {self._remedy()}"

    def _remedy(self) -> str:
        sampling = self._sampling
        if sampling.truncates and not sampling.replays and not self._settings.raw_logprobs:
            return f"The sampler truncates and the trainer does not. Set `{SAMPLING}.replay = true`."
        if bits := self._settings.weight_bits:
            return f"The server rounds its weights to {bits} bits, as `inference.weight_bits` asks."
        return (
            'The server and the trainer compute different logits. Try `model.dtype = "float32"`, '
            "and remove any quantisation from `inference.vllm`."
        )

    def _mass_leaves(self, row: Metrics) -> str | None:
        masses = {int(key.removeprefix(KEPT_MASS_AT)): row[key] for key in row if key.startswith(KEPT_MASS_AT)}
        self._fresh_mass = masses.pop(0, self._fresh_mass)
        # Fresh rollouts can be rare, and the last ones seen may have kept far more than top_p promises.
        expected = min(self._fresh_mass, self._sampling.top_p)
        staleness = min(masses, key=masses.__getitem__, default=None)
        if staleness is None or masses[staleness] >= expected - MAX_LOST_MASS:
            return None
        return (
            f"At staleness {staleness}, masks hold {masses[staleness]:.0%} of the policy's mass; fresh ones held "
            f"{self._fresh_mass:.0%}. The mismatch KL can't see this. "
            "Lower `trainer.optim.lr` or `orchestrator.max_off_policy_steps`."
        )


def _length_limits(sampling: str) -> str:
    return f"`{sampling}.max_completion_tokens` or an agent's own limit, and `seq_len` if prompt and reply fill it"
