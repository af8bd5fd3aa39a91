"""The run's environments, loaded, each with its settings."""

from collections.abc import Sequence
from dataclasses import replace

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.curriculum import CurriculumConfig
from prime_rl.configs.evals import EvalConfig
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.sampling import SamplingConfig
from prime_rl.configs.sources import SourceConfig
from prime_rl.custom.advantage import load_advantage
from prime_rl.envs.loading import has_tools, load_env
from prime_rl.envs.table import keep_apart
from prime_rl.errors import UserError
from prime_rl.models.chat import Chat
from prime_rl.orchestrator.groups import Source


def load_sources(config: OrchestratorConfig, trains: bool = True) -> tuple[list[Source], list[Source]]:
    """Load the sources to train on, and those that `[orchestrator.eval]` names."""

    def load(source: SourceConfig, group_size: int, sampling: SamplingConfig, algo: AlgoConfig) -> Source:
        settings = source.group_size or group_size, source.own_sampling(sampling)
        algorithm = load_advantage(algo), source.curriculum or CurriculumConfig()
        return Source(source.name, source.ratio, load_env(source), *settings, *algorithm, algo=algo, config=source)

    if trains and not config.train.source:
        raise UserError("There is nothing to train on. Add an `[[orchestrator.train.source]]` table.")
    evals = config.eval or EvalConfig()
    trained, evaluated = config.sources()
    train = [load(source, config.group_size, config.train.sampling, config.algos[source.name]) for source in trained]
    named = [load(source, evals.group_size, evals.sampling, AlgoConfig()) for source in evaluated]
    keep_apart([source.env.taskset for source in (*train, *named)])
    return train, named


def sources_to_evaluate(config: OrchestratorConfig, train: Sequence[Source], named: Sequence[Source]) -> list[Source]:
    if config.eval is None or named:
        return list(named)
    unscored = {source.name for source in config.train.source if source.data and not source.rewards}
    scored = [source for source in train if source.name not in unscored]
    if unscored and not scored:
        raise UserError(
            "An eval needs rewards, and no source has any. Give one `rewards`, add an [[orchestrator.eval.source]], "
            "or turn the evals off with --no-orchestrator.eval."
        )
    evals = config.eval
    return [replace(each, group_size=evals.group_size, sampling=evals.sampling, algo=AlgoConfig()) for each in scored]


def require_tools(sources: Sequence[Source], chat: Chat) -> None:
    if any(has_tools(type(source.env.taskset)) for source in sources):
        chat.require_tools()
