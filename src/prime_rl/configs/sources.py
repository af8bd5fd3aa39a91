"""Where tasks and their rewards come from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator

from prime_rl import script
from prime_rl.configs.algorithm import AlgoConfig, CurriculumConfig
from prime_rl.configs.base import OpenTable, Section
from prime_rl.configs.data import EVAL_FRACTION, Rewards, TableConfig
from prime_rl.configs.sampling import SamplingConfig
from prime_rl.errors import UserError

S = TypeVar("S", bound=SamplingConfig)
ALL = -1


def _some_or_all(count: int) -> int:
    if count < 1 and count != ALL:
        raise ValueError(f"must be at least 1, or {ALL} for all")
    return count


SomeOrAll = AfterValidator(_some_or_all)


class SourceConfig(Section):
    """A table of tasks with `data` and `rewards`, or a verifiers environment with `env`."""

    name: str = Field("", description="Its name in metrics. Unset: that of its file, dataset or taskset.")
    ratio: float = Field(1.0, gt=0, description="Its weight among the sources.")
    env: dict[str, Any] = Field({}, description="verifiers' settings: `taskset.id`, `agent.harness.id` and so on.")
    data: TableConfig | None = None
    agent: str | None = Field(
        None, description="With `data`: a `file.py:function` that gets an OpenAI client and a row."
    )
    rewards: Rewards = []
    group_size: int | None = Field(None, ge=1, description="Unset: the orchestrator's, or the eval's.")
    num_examples: Annotated[int, SomeOrAll] | None = Field(None, description="Only in an eval. Unset: the eval's.")
    interval: int | None = Field(None, ge=1, description="Only in an eval. Unset: the eval's.")
    sampling: OpenTable = Field({}, description="The sampling keys in which it differs.")
    algo: AlgoConfig | None = None
    curriculum: CurriculumConfig | None = None

    @property
    def is_scored(self) -> bool:
        return bool(self.env or self.rewards or self.agent)

    def own_sampling(self, shared: S) -> S:
        try:
            return shared.model_validate(shared.model_dump() | self.sampling)
        except ValidationError as error:
            first = error.errors()[0]
            key, problem = ".".join(("sampling", *map(str, first["loc"]))), first["msg"].removeprefix("Value error, ")
            raise ValueError(f"the source {self.name!r}: {key}: {problem}") from None

    @field_validator("env")
    @classmethod
    def _names_a_taskset(cls, env: dict[str, Any]) -> dict[str, Any]:
        taskset = env.get("taskset")
        if env and (not isinstance(taskset, dict) or not isinstance(taskset.get("id"), str) or not taskset["id"]):
            raise ValueError('needs a taskset, such as env.taskset.id = "reverse-text"')
        return env

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if self.env and (self.data or self.rewards or self.agent):
            raise ValueError("an `env` brings its own tasks and rewards, so it can't have `data`, `rewards` or `agent`")
        if not self.env and not self.data:
            raise ValueError(
                'needs a table, such as data.path = "sums.csv", or a taskset, such as env.taskset.id = "reverse-text"'
            )
        origin = Path(self.data.origin if self.data else self.env["taskset"]["id"]).absolute()
        self.name = self.name or origin.name.removeprefix(script.PREFIX).lstrip(".").partition(".")[0]
        return self


def _distinct_names(sources: list[SourceConfig]) -> list[SourceConfig]:
    names = [source.name for source in sources]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two sources are named {repeated[0]!r}; give each a name of its own")
    return sources


Sources = Annotated[list[SourceConfig], AfterValidator(_distinct_names)]


def with_table_defaults(
    train: Sequence[SourceConfig], evals: Sequence[SourceConfig], algo: AlgoConfig | None = None
) -> tuple[list[SourceConfig], list[SourceConfig]]:
    """The same sources, with the settings of each table that depend on the other sources filled in.

    `algo` is that of the training sources that have none of their own.
    """

    def for_training(source: SourceConfig) -> SourceConfig:
        if source.data is None or source.data.eval_fraction is not None:
            return source
        shared = [each.data for each in evals if each.data and each.data.has_rows_of(source.data)]
        fractions = [EVAL_FRACTION if data.eval_fraction is None else data.eval_fraction for data in shared]
        return _with_data(source, eval_fraction=max(fractions, default=0 if evals else EVAL_FRACTION))

    def for_evals(source: SourceConfig) -> SourceConfig:
        if source.data is None:
            return source
        shared = [each for each in tables if each.data and each.data.has_rows_of(source.data)]
        if not source.is_scored and len(models := shared or tables) == 1 and (data := models[0].data):
            reading = {"prompt_column", "system_prompt", "ignore_columns", "json_columns", "conversational"}
            taken = data.model_dump(include=reading)
            source = _with_data(source, **taken | source.data.model_dump(exclude_defaults=True))
            source = source.model_copy(update={"rewards": models[0].rewards, "agent": models[0].agent})
        if source.data and source.data.eval_fraction is None:
            return _with_data(source, eval_fraction=shared[0].data.eval_fraction if shared and shared[0].data else 1)
        return source

    trained = list(map(for_training, train))
    tables = [source for source in trained if source.data]
    evaluated = list(map(for_evals, evals))
    rewarded = [source for source in trained if (source.algo or algo or AlgoConfig()).uses_rewards]
    for source in (*rewarded, *evaluated):
        if not source.is_scored:
            raise UserError(
                f'The source {source.name!r} has `data` and no `rewards`. Add some: rewards = ["exact_match"], '
                'or rewards = ["my_rewards.py:correct"].'
            )
    return trained, evaluated


def _with_data(source: SourceConfig, **changes: Any) -> SourceConfig:
    return source.model_copy(update={"data": source.data and source.data.model_copy(update=changes)})
