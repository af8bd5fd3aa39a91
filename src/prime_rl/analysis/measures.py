"""The figures and curves that sum a run up."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from statistics import fmean

from prime_rl.analysis.scores import HeldOutReward
from prime_rl.run.metrics import (
    ENTROPY,
    EVAL_REWARD,
    FULL_ENTROPY,
    INITIAL_EVAL_REWARD,
    KEPT_MASS,
    MASK_SIZE,
    MISMATCH_KL,
    RATIO,
    REFERENCE_KL,
    REWARD,
    ROUTING_MISMATCH,
    TEACHER_KL,
    Metrics,
)

Summary = Callable[[Sequence[Metrics]], float | None]


@dataclass(frozen=True)
class Measure:
    key: str  # its name in JSON
    label: str
    summarize: Summary
    format: str = ".3f"  # or "time", for seconds


def mean(metric: str, steps: slice = slice(None), weight: Sequence[str] = ()) -> Summary:
    """Average over the rows in `steps` that have the metric, each weighing the product of the metrics in `weight`."""

    def summarize(rows: Sequence[Metrics]) -> float | None:
        having = [row for row in rows[steps] if metric in row]
        weights = [prod(row.get(factor, 1) for factor in weight) for row in having]
        return fmean([row[metric] for row in having], weights) if sum(weights) else None

    return summarize


def latest(metric: str) -> Summary:
    return lambda rows: next((row[metric] for row in reversed(rows) if metric in row), None)


def largest(metric: str) -> Summary:
    return lambda rows: max((row[metric] for row in rows if metric in row), default=None)


def initial_eval_reward(rows: Sequence[Metrics]) -> float | None:
    """Find the starting model's reward. A folder that `evals` wrote has it in a line for step 0."""
    is_own_line = rows and rows[0]["step"] == 0
    return rows[0].get(EVAL_REWARD) if is_own_line else latest(INITIAL_EVAL_REWARD)(rows)


def loop_time(rows: Sequence[Metrics]) -> float | None:
    """Add up the steps. Collecting batch 1 stands for the wait for it, which depends on who started first."""
    times = [row["time/step"] for row in rows if "time/step" in row]
    if not times:
        return None
    wait = rows[0].get("time/wait_for_batch", 0)
    return sum(times) - wait + rows[0].get("time/collect", wait)


def supervised_loss(rows: Sequence[Metrics]) -> float | None:
    """Average the last losses, unless they are RL's, which say nothing about progress."""
    return None if any(RATIO in row for row in rows) else mean("loss/mean", LAST_THREE)(rows)


FIRST, FROM_SECOND, LAST_THREE = slice(1), slice(1, None), slice(-3, None)
REQUESTS = ["inference/requests"]
TOKENS = [*REQUESTS, "inference/agg/request_generation_tokens"]

SECTIONS = {
    "Learning": [
        Measure("first_reward", "Reward, step 1", mean(REWARD, FIRST)),
        Measure("reward", "Reward, last 3 steps", mean(REWARD, LAST_THREE)),
        Measure("initial_eval_reward", "Held-out reward, before", initial_eval_reward),
        Measure("eval_reward", "Held-out reward, latest", latest(EVAL_REWARD)),
        Measure("teacher_kl", "Teacher KL, last 3 steps", mean(TEACHER_KL, LAST_THREE), ".3g"),
        Measure("loss", "Loss, last 3 steps", supervised_loss),
        Measure("val_loss", "Validation loss, latest", latest("val/loss")),
        Measure("entropy", "Entropy, last 3 steps", mean(ENTROPY, LAST_THREE)),
        Measure("full_vocab_entropy", "Whole-vocabulary entropy", mean(FULL_ENTROPY, LAST_THREE)),
    ],
    "Trainer against sampler": [
        Measure("first_ratio", "Ratio, step 1", mean(RATIO, FIRST), ".4f"),
        Measure("ratio", "Ratio, all steps", mean(RATIO), ".4f"),
        Measure("first_mismatch_kl", "Mismatch KL, step 1", mean(MISMATCH_KL, FIRST), ".1e"),
        Measure("mismatch_kl", "Mismatch KL, all steps", mean(MISMATCH_KL), ".1e"),
        Measure("mismatch_kl_p99", "Mismatch KL, p99", mean("mismatch_kl/all/p99"), ".1e"),
        Measure("mismatch_kl_max", "Mismatch KL, worst token", largest("mismatch_kl/all/max"), ".1e"),
        Measure("routing_mismatch", "Routes overruled", mean(ROUTING_MISMATCH), ".4f"),
        Measure("mask_size", "Mask size", mean(MASK_SIZE), ".1f"),
        Measure("kept_mass", "Kept mass", mean(KEPT_MASS)),
    ],
    "Time": [
        Measure("loop_time_s", "Whole loop", loop_time, "time"),
        Measure("request_time_s", "Inference per request", mean("inference/request_time", weight=REQUESTS), "time"),
        Measure(
            "decode_time_per_token_s",
            "Decode per token",
            mean("inference/decode_time_per_token", weight=TOKENS),
            "time",
        ),
        Measure("model_call_s", "Model call, from step 2", mean("time/model_call", FROM_SECOND), "time"),
    ],
}

CURVES = {
    REWARD: "Reward",
    EVAL_REWARD: "Held-out reward",
    TEACHER_KL: "Teacher KL",
    REFERENCE_KL: "Reference KL",
    "train/completion_tokens/mean": "Length, tokens",
    "train/truncated_fraction": "Truncated share",
    "train/no_signal_fraction": "No-signal share",
    "replay/singleton_fraction": "Single-id masks",
    "optim/grad_norm": "Gradient norm",
    RATIO: "Importance ratio",
    MISMATCH_KL: "Mismatch KL",
    ROUTING_MISMATCH: "Routes overruled",
    ENTROPY: "Entropy",
    FULL_ENTROPY: "Whole-vocab entropy",
    KEPT_MASS: "Kept mass",
    "time/model_call": "Model call, seconds",
    "loss/mean": "Loss",
    "val/loss": "Validation loss",
}

FURTHER_EVAL = "eval_reward/"  # and the name of a sampling: the key of its measure


def sections_with(samplings: Iterable[str]) -> dict[str, list[Measure]]:
    """Extend `SECTIONS` with a row for each further sampling of the evals."""
    rewards = map(HeldOutReward, samplings)
    further = [Measure(FURTHER_EVAL + each.sampling, each.label, latest(each.metric)) for each in rewards]
    learning = SECTIONS["Learning"]
    place = 1 + [measure.key for measure in learning].index("eval_reward")
    return SECTIONS | {"Learning": [*learning[:place], *further, *learning[place:]]}


def curves_with(samplings: Iterable[str]) -> dict[str, str]:
    """Extend `CURVES` with one for each further sampling of the evals."""
    rewards = {metric: CURVES[metric] for metric in (REWARD, EVAL_REWARD)}
    return rewards | {each.metric: each.label for each in map(HeldOutReward, samplings)} | CURVES
