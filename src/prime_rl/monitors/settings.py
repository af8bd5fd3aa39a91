"""What monitors look up in a run's settings, which they have as plain data."""

from typing import Any

from pydantic import ValidationError

from prime_rl.configs.sampling import TrainSamplingConfig


def train_sampling(settings: dict[str, Any]) -> TrainSamplingConfig | None:
    """How a run's rollouts were drawn: where sources differ, those of the first.

    None for a run that has none, or whose settings this version can't read.
    """
    try:
        train = settings["orchestrator"]["train"]
        own = [source.get("sampling", {}) for source in train.get("source", [])] or [{}]
        return TrainSamplingConfig.model_validate(train["sampling"] | own[0])
    except (KeyError, TypeError, AttributeError, ValidationError):
        return None


def sources_without_advantages(settings: dict[str, Any]) -> set[str]:
    """Those that learn from a teacher alone. Their rewards, if they have any, are only watched."""
    return {name for name, algo in _algos(settings).items() if algo.get("reward_weight") == 0}


def sources_with_teachers(settings: dict[str, Any]) -> set[str]:
    return {name for name, algo in _algos(settings).items() if algo.get("teacher")}


def _algos(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    orchestrator = settings.get("orchestrator", {})
    sources = orchestrator.get("train", {}).get("source", [])
    return {source.get("name"): source.get("algo") or orchestrator.get("algo", {}) for source in sources}


def eval_samplings(settings: dict[str, Any]) -> list[str]:
    """The names of the evals' further samplings."""
    return list((settings.get("orchestrator", {}).get("eval") or {}).get("samplings", {}))
