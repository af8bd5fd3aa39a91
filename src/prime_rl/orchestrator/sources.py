"""The run's environments, loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

import verifiers.v1 as vf

from prime_rl.configs.orchestrator import OrchestratorConfig, SourceConfig
from prime_rl.envs.loading import load_env
from prime_rl.errors import UserError


@dataclass(frozen=True)
class Source:
    name: str
    ratio: float
    env: vf.Env


def load_sources(config: OrchestratorConfig) -> tuple[list[Source], list[Source]]:
    """Those to train on, and those that `[orchestrator.eval]` names."""
    if not config.train.source:
        raise UserError("There is nothing to train on. Add an `[[orchestrator.train.source]]` table.")
    return _load(config.train.source), _load(config.eval.source if config.eval else [])


def check_sources(config: OrchestratorConfig) -> None:
    """Raise UserError if a taskset, its data or its harness can't be loaded. It needs no model and no server."""
    train, evals = load_sources(config)
    for source in (*train, *evals):
        if next(iter(source.env.taskset), None) is None:
            raise UserError(f"The source {source.name!r} has no tasks.")


def _load(configs: Sequence[SourceConfig]) -> list[Source]:
    return [Source(config.name, config.ratio, load_env(config)) for config in configs]
