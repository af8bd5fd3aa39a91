"""What monitors and views look up in a run's settings, which any release may have saved."""

from typing import Any

import msgspec
from pydantic import ValidationError

from prime_rl.configs.sampling import TrainSamplingConfig
from prime_rl.configs.tree import merge, nest

TAIL_KEY = "orchestrator.train.sampling.tail_samples"
LATER_TERMS = (TAIL_KEY, "trainer.loss.kept_mass_coef")  # unset, each is on under replay


class SettingsSummary(msgspec.Struct, frozen=True):
    max_steps: int | None = None
    seed: int | None = None
    model: str | None = None
    keep_batches: int | None = None
    weight_bits: int | None = None
    raw_logprobs: bool = False
    eval_samplings: list[str] = []  # the names of the further ones
    sources_with_teachers: set[str] = set()
    sources_without_advantages: set[str] = set()  # they learn from a teacher alone, and their rewards are only logged


def is_of_sft(settings: dict[str, Any]) -> bool:
    return "optim" in settings


def without_later_terms(settings: dict[str, Any], defaults_version: int) -> dict[str, Any]:
    """Switch off what the run's release didn't have."""
    if settings and not is_of_sft(settings) and defaults_version < 3:
        for key in LATER_TERMS:
            settings = merge(nest(key.split("."), 0), settings)
    return settings


def summarize_settings(settings: dict[str, Any]) -> SettingsSummary:
    """Pick out the few settings that are needed, so that the others can be of any version."""
    orchestrator, inference = settings.get("orchestrator", {}), settings.get("inference", {})
    sources = orchestrator.get("train", {}).get("source", [])
    algos = {source.get("name"): source.get("algo") or orchestrator.get("algo", {}) for source in sources}
    needed = {
        "max_steps": settings.get("max_steps"),
        "seed": settings.get("seed"),
        "model": settings.get("model", {}).get("name"),
        "keep_batches": settings.get("trainer", {}).get("keep_batches"),
        "weight_bits": inference.get("weight_bits"),
        "raw_logprobs": inference.get("logprobs") == "raw",
        "eval_samplings": list((orchestrator.get("eval") or {}).get("samplings", {})),
        "sources_with_teachers": {str(name) for name, algo in algos.items() if algo.get("type") in ("opd", "opsd")},
        "sources_without_advantages": {str(name) for name, algo in algos.items() if algo.get("reward_weight") == 0},
    }
    return msgspec.convert(needed, SettingsSummary)


def train_sampling(settings: dict[str, Any]) -> TrainSamplingConfig | None:
    """Find how a run's rollouts were sampled. Where sources differ, it is the first's sampling.

    None for a run that has none, or whose settings this version can't read.
    """
    try:
        train = settings["orchestrator"]["train"]
        own = [source.get("sampling", {}) for source in train.get("source", [])] or [{}]
        return TrainSamplingConfig.model_validate(train["sampling"] | own[0])
    except (KeyError, TypeError, AttributeError, ValidationError):
        return None
