"""Where tasks and their rewards come from."""

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, Field, ValidationError, field_validator

from prime_rl.configs.algorithm import AlgoConfig, CurriculumConfig
from prime_rl.configs.base import OpenTable, Section
from prime_rl.configs.sampling import SamplingConfig

S = TypeVar("S", bound=SamplingConfig)


class SourceConfig(Section):
    """An environment to draw rollouts from."""

    name: str = Field(min_length=1, description="Its name in metrics.")
    ratio: float = Field(1.0, gt=0, description="Its weight among the sources.")
    env: dict[str, Any] = Field(description="verifiers' settings: `taskset.id`, `agent.harness.id` and so on.")
    group_size: int | None = Field(
        None, ge=1, description="Rollouts of each of its prompts. Unset: `orchestrator.group_size`, or 1 in an eval."
    )
    sampling: OpenTable = Field({}, description="The sampling keys in which it differs from the other sources.")
    algo: AlgoConfig | None = None
    curriculum: CurriculumConfig | None = None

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
        if not isinstance(taskset, dict) or not isinstance(taskset.get("id"), str) or not taskset["id"]:
            raise ValueError('needs a taskset, such as env.taskset.id = "reverse-text"')
        return env


def _distinct_names(sources: list[SourceConfig]) -> list[SourceConfig]:
    names = [source.name for source in sources]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two sources are named {repeated[0]!r}; give each a name of its own")
    return sources


Sources = Annotated[list[SourceConfig], AfterValidator(_distinct_names)]
